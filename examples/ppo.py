"""PPO on a random rollout: an actor-critic with two categorical heads."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.distributions import Categorical
from torch.utils.data import DataLoader, TensorDataset

from lightning_graphviz import GraphCallback


class Extractor(nn.Module):
    def __init__(self):
        super().__init__()
        self.policy_net = nn.Sequential(nn.Linear(25, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh())
        self.value_net = nn.Sequential(nn.Linear(25, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh())

    def forward(self, observations):
        return self.policy_net(observations), self.value_net(observations)


class PPO(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.mlp_extractor = Extractor()
        self.action_net = nn.Linear(64, 10)
        self.value_net = nn.Linear(64, 1)

    def forward(self, observations, actions=None):
        for_policy, for_value = self.mlp_extractor(observations)
        heads = [Categorical(logits=logits) for logits in self.action_net(for_policy).split([5, 5], dim=1)]
        if actions is None:
            actions = torch.stack([head.sample() for head in heads], dim=1).view(-1, 2)
        log_probs = [head.log_prob(action) for head, action in zip(heads, actions.unbind(1))]
        return actions, self.value_net(for_value), torch.stack(log_probs, dim=1).sum(dim=1)

    def training_step(self, batch):
        observations, actions, old_log_prob, advantage, returns = batch
        _, values, log_prob = self(observations, actions)
        ratio = (log_prob - old_log_prob).exp()
        policy_loss = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
        return policy_loss + 0.5 * nn.functional.mse_loss(values.squeeze(1), returns)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=3e-4)

    def train_dataloader(self):
        steps = torch.randn(64, 25), torch.randint(5, (64, 2)), torch.full((64,), -3.2)
        return DataLoader(TensorDataset(*steps, torch.randn(64), torch.randn(64)), batch_size=16)


if __name__ == "__main__":
    pl.Trainer(max_epochs=1, callbacks=[GraphCallback()]).fit(PPO())
