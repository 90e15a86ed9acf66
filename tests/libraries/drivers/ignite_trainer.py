import torch
from ignite.engine import create_supervised_trainer

model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3))
x, y = torch.randn(96, 8), torch.randint(3, (96,))
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), batch_size=8)
create_supervised_trainer(
    model, torch.optim.Adam(model.parameters()), torch.nn.CrossEntropyLoss(), gradient_accumulation_steps=3
).run(loader, max_epochs=4)
