"""Soft actor-critic on random transitions: three losses, three optimizers and a target network."""

import copy
import math

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_graphviz import GraphCallback


class Actor(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU())
        self.mean = nn.Linear(256, 1)
        self.log_std = nn.Linear(256, 1)

    def forward(self, state):
        hidden = self.body(state)
        mean = self.mean(hidden)
        std = (-5 + 3.5 * (self.log_std(hidden).tanh() + 1)).exp()
        policy = torch.distributions.Normal(mean, std)
        draw = policy.sample()
        action = draw.tanh()
        return action, policy.log_prob(draw) - (1 - action**2 + 1e-6).log()


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(3, 256), nn.ReLU())
        self.score = nn.Sequential(nn.Linear(257, 256), nn.ReLU(), nn.Linear(256, 1))

    def forward(self, state, action):
        return self.score(torch.cat([self.encode(state), action], dim=1))


class SAC(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.actor, self.critic = Actor(), Critic()
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(0.2)))

    def forward(self, state):
        """The policy loss, and the log-probability of the actions drawn.

        As in the published graph that this rebuilds, the action is drawn with `sample`, so the critic's
        score sends the actor no gradient. A SAC meant to learn draws it with `rsample`.
        """
        action, log_prob = self.actor(state)
        return (self.log_alpha.exp().item() * log_prob - self.critic(state, action)).mean(), log_prob

    def training_step(self, batch):
        state, action, reward, next_state = batch
        for_critic, for_actor, for_alpha = self.optimizers()
        with torch.no_grad():
            next_action, next_log_prob = self.actor(next_state)
            goal = reward + 0.99 * (self.target(next_state, next_action) - self.log_alpha.exp() * next_log_prob)
        self.update(for_critic, nn.functional.mse_loss(self.critic(state, action), goal))
        policy_loss, log_prob = self(state)
        self.update(for_actor, policy_loss)
        self.update(for_alpha, -(self.log_alpha * (log_prob.detach() - 1)).mean())
        for slow, fast in zip(self.target.parameters(), self.critic.parameters()):
            slow.lerp_(fast.detach(), 0.005)

    def update(self, optimizer, loss):
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()

    def configure_optimizers(self):
        groups = self.critic.parameters(), self.actor.parameters(), [self.log_alpha]
        return [torch.optim.Adam(group, lr=3e-4) for group in groups]

    def train_dataloader(self):
        data = TensorDataset(torch.randn(64, 3), torch.rand(64, 1), torch.randn(64, 1), torch.randn(64, 3))
        return DataLoader(data, batch_size=16)


if __name__ == "__main__":
    pl.Trainer(max_epochs=1, callbacks=[GraphCallback()]).fit(SAC())
