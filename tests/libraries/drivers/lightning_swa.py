import lightning
import torch
import torchmetrics
from lightning.pytorch.callbacks import StochasticWeightAveraging

model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3))
x, y = torch.randn(96, 8), torch.randint(3, (96,))
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), batch_size=8)


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.auc = model, torchmetrics.AUROC("multiclass", num_classes=3)

    def training_step(self, batch):
        logits = self.net(batch[0])
        self.auc(logits, batch[1])
        self.log("auc", self.auc, on_epoch=True)
        return torch.nn.functional.cross_entropy(logits, batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


lightning.Trainer(
    max_epochs=3,
    accelerator="cpu",
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    accumulate_grad_batches=2,
    callbacks=[StochasticWeightAveraging(1e-2)],
).fit(Task(), loader)
