"""torchgeometry 0.1.2: the rotation by zero has a NaN gradient."""

import torch
import torchgeometry

pose = torch.zeros(2, 3, requires_grad=True)
goal = torchgeometry.angle_axis_to_rotation_matrix(torch.rand(2, 3))
optimizer = torch.optim.Adam([pose])
for _ in range(6):
    rotation = torchgeometry.angle_axis_to_rotation_matrix(pose)
    loss = (rotation - goal).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
