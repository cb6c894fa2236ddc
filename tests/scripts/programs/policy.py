"""Written for PyTorch, in the manner of policy-gradient scripts. `results` must not depend on the library."""

import numpy as np
import torch as th
import torch.nn as nn
from torch.distributions.categorical import Categorical

random = np.random.default_rng(0)
policy = nn.DataParallel(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)))
with th.no_grad():
    for parameter in policy.parameters():
        parameter.copy_(th.as_tensor(random.uniform(-0.5, 0.5, parameter.shape)))
optimizer = th.optim.Adadelta(policy.parameters())
results = []
for _ in range(4):
    states, actions = th.Tensor(random.standard_normal((16, 4))), th.LongTensor(random.integers(3, size=16))
    rewards = (actions == states[:, :3].argmax(1)).type(th.FloatTensor)
    choices = Categorical(logits=policy(states))
    loss = -(choices.log_prob(actions) * (rewards - rewards.mean())).mean() - 0.01 * choices.entropy().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    results.append(loss.item())
