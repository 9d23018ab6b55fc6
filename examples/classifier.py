"""A small PyTorch classifier. `python examples/classifier.py DATA STEPS` trains it, and writes classifier.pt.

With `adversarial` as a third argument, it trains on FGSM examples from a random start, and writes adversarial.pt.
"""

import sys

import torch
from torch import nn

import jaxpure


def untrained():
    layers = []
    for inputs, outputs in ((3, 32), (32, 64), (64, 128)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 4 * 4, 10))


def trained(name="classifier"):
    module = untrained()
    module.load_state_dict(torch.load(f"{name}.pt"))
    return module.eval()


def adversarial():
    return trained("adversarial")


def attacked(module, x, y, budget=8 / 255):
    start = (x + budget * (2 * torch.rand_like(x) - 1)).requires_grad_()
    (gradient,) = torch.autograd.grad(nn.functional.cross_entropy(module(start), y), start)
    return (start.detach() + 1.25 * budget * gradient.sign()).clamp(x - budget, x + budget).clamp(0, 1)


def train(data, steps, name="classifier"):
    torch.manual_seed(0)
    images, labels = map(torch.from_numpy, jaxpure.load_data(data, split="train"))
    module = untrained()
    optimizer = torch.optim.Adam(module.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)
    for rows in torch.randint(len(images), (steps, 64)):
        x, y = images[rows].permute(0, 3, 1, 2), labels[rows].long()
        x = attacked(module, x, y) if name == "adversarial" else x
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(x), y).backward()
        optimizer.step()
        schedule.step()
    torch.save(module.state_dict(), f"{name}.pt")


if __name__ == "__main__":
    train(sys.argv[1], int(sys.argv[2]), *sys.argv[3:])
