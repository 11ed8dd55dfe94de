"""A trainer publishes a language model's weights, and inference workers that come and go pull them.

    python weight_updates.py                                 # a tiny transformer; downloads nothing
    python weight_updates.py --model distilbert/distilgpt2   # needs `transformers`

The trainer sends nothing, and a worker needs only its ticket. This program starts the workers itself, kills
one, adds another, and checks every rollout against the trainer's own for the same version of the weights.
"""

import argparse
import importlib
import json
import multiprocessing
import time
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from torch import Tensor, nn

import ignis
from ignis import transfer

TEXT = "The trainer publishes its weights, and the workers pull them whenever they like."
PROMPT_TOKENS, NEW_TOKENS = 4, 12
#: The weights follow a header, which begins with their version.
HEADER_BYTES = 64


class TinyTransformer(nn.Module):
    """Predicts the next byte."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(len(TEXT), width)
        self.block = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True, norm_first=True)
        self.head = nn.Linear(width, 256)

    def forward(self, tokens: Tensor) -> tuple[Tensor]:
        mask = nn.Transformer.generate_square_subsequent_mask(length := tokens.shape[1])
        inputs = self.tokens(tokens) + self.positions.weight[:length]
        return (self.head(self.block(inputs, mask, is_causal=True)),)


class Policy:
    """A model whose parameters are views of one flat buffer, so that one transfer moves them all."""

    def __init__(self, name: str | None) -> None:
        # The same arithmetic in every process gives the same tokens.
        torch.set_num_threads(1)
        self.model: nn.Module
        if name:
            transformers = importlib.import_module("transformers")
            self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
            tokenizer = transformers.AutoTokenizer.from_pretrained(name)
            self.text, self.decode = torch.tensor([tokenizer.encode(TEXT)]), tokenizer.decode
        else:
            self.model, self.text = TinyTransformer(), torch.tensor([list(TEXT.encode())])
            self.decode = lambda tokens: bytes(tokens).decode("ascii", "replace")
        parameters = list(self.model.eval().parameters())
        sizes = [parameter.numel() for parameter in parameters]
        # Any tensor would do. Workers on this host map shared memory, which is the fastest path.
        self.buffer = torch.frombuffer(ignis.SharedMemory(HEADER_BYTES + 4 * sum(sizes)), dtype=torch.uint8)
        self.version = self.buffer[:8].view(torch.int64)
        self.weights = self.buffer[HEADER_BYTES:].view(torch.float32)
        for parameter, part in zip(parameters, self.weights.split(sizes), strict=True):
            parameter.data = part.view_as(parameter).copy_(parameter.data)

    def loss(self) -> Tensor:
        """An RL trainer would score the workers' rollouts here. This one learns a sentence by heart."""
        return nn.functional.cross_entropy(self.model(self.text[:, :-1])[0][0], self.text[0, 1:])

    @torch.no_grad()
    def rollout(self) -> dict[str, Any]:
        """The greedy tokens, and their log-probability, which shows even a small change in the weights."""
        tokens, logprob = self.text[:, :PROMPT_TOKENS], 0.0
        for _ in range(NEW_TOKENS):
            best = self.model(tokens)[0][:, -1:].log_softmax(-1).max(-1)
            tokens, logprob = torch.cat([tokens, best.indices], dim=1), logprob + best.values.item()
        return {"version": int(self.version), "tokens": tokens[0].tolist(), "logprob": logprob}


def work(name: str, model: str | None, ticket: bytes) -> None:
    policy, agent, version = Policy(model), transfer.Agent(name), 0
    mine, trainer = agent.register(policy.buffer, access="local"), agent.open(ticket)
    while True:
        try:
            agent.read(mine, trainer, [(0, 0, HEADER_BYTES)]).wait()
            if int(policy.version) == version:
                time.sleep(0.01)
                continue
            # The version comes again, since it may have changed. A read that succeeds has all of one update.
            agent.read(mine, trainer).wait()
            agent.read(mine, trainer, pieces=[], notify=json.dumps(policy.rollout()).encode()).wait()
            version = int(policy.version)
        except ignis.InUseError:  # The trainer is in the middle of an update.
            time.sleep(0.01)
        except (ignis.RevokedError, ignis.PeerLostError):  # It has finished.
            return


def train(model: str | None, steps: int) -> None:
    # The fork server imports PyTorch once for all workers, and has none of this process's state.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    torch.manual_seed(0)
    policy, rate = Policy(model), 0.001 if model else 0.5
    workers: dict[str, BaseProcess] = {}
    #: The trainer's own rollout for each version, and the newest version that each worker has used.
    expected: dict[int, dict[str, Any]] = {}
    newest: dict[str, int] = {}

    with transfer.Agent("trainer") as agent, agent.register(policy.buffer, access="read") as region:

        def start(name: str) -> None:
            print(f"starting {name}")
            workers[name] = context.Process(target=work, args=(name, model, region.ticket()), daemon=True)
            workers[name].start()

        def check_rollouts(oldest: int) -> None:
            """Takes rollouts until every living worker has used version `oldest` or a later one."""
            while any(newest.get(name, 0) < oldest for name in workers):
                note = agent.next_notification(timeout=300)
                rollout = json.loads(note)
                newest[note.sender] = used = rollout["version"]
                if rollout != expected[used]:
                    raise SystemExit(f"{note.sender} gave {rollout}, but the trainer {expected[used]}")
                print(f"  {note.sender} with version {used}: {policy.decode(rollout['tokens'])!r}")

        start("worker-a")
        start("worker-b")
        for version in range(1, steps + 1):
            policy.model.zero_grad()
            (loss := policy.loss()).backward()
            # Workers may read during the backward pass, but a read that overlaps this step of SGD fails.
            with region.take_back(), torch.no_grad():
                for parameter in policy.model.parameters():
                    if parameter.grad is not None:
                        parameter.sub_(parameter.grad, alpha=rate)
                policy.version.fill_(version)
            expected[version] = policy.rollout()
            print(f"version {version}: loss {loss.item():.3f}")
            if version == steps // 2:
                print("killing worker-a")
                workers.pop("worker-a").kill()
                start("worker-c")
            # As in asynchronous RL, a worker may lag by one version.
            check_rollouts(version - 1)
        check_rollouts(steps)
    for worker in workers.values():
        worker.join()
    print(f"all rollouts of {len(newest)} workers had the trainer's tokens")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", metavar="NAME", help="a causal language model from Hugging Face")
    parser.add_argument("--steps", type=int, default=20, help="how many updates to make, at least 6")
    arguments = parser.parse_args()
    if arguments.steps < 6:
        parser.error("--steps must be at least 6, so that a worker has run before it is killed")
    train(arguments.model, arguments.steps)
