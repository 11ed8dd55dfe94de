"""Generates text with a model that Transformers shards over the ranks. It knows nothing of Ignis."""

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, AutoTokenizer

# GPT-2 has no plan for tensor parallelism. This model's heads divide among three ranks.
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
model = AutoModelForCausalLM.from_pretrained(NAME, tp_plan="auto", dtype=torch.float32)
weight = model.model.layers[0].mlp.up_proj.weight
shard = weight.to_local() if isinstance(weight, DTensor) else weight
assert len(shard) * dist.get_world_size() == model.config.intermediate_size, "the model is not sharded"
prompt = AutoTokenizer.from_pretrained(NAME)("The three largest oceans are", return_tensors="pt")
tokens = model.generate(**prompt, min_new_tokens=16, max_new_tokens=16, do_sample=False)
if dist.get_rank() == 0:
    print("result:", tokens[0].tolist())
dist.destroy_process_group()
