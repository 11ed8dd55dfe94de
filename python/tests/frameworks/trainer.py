"""Fine-tunes distilgpt2 on made-up text with Transformers' Trainer. It knows nothing of Ignis."""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

NAME = "distilbert/distilgpt2"
set_seed(0)
tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME)
lines = [f"The kiln in room {room} holds {room * 7 % 10} pots, and it is warm." for room in range(10, 58)]
data = [{"input_ids": ids, "labels": ids} for ids in tokenizer(lines)["input_ids"]]
arguments = TrainingArguments(
    sys.argv[1],
    use_cpu=True,
    ddp_backend="gloo",
    max_steps=5,
    per_device_train_batch_size=2,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
trainer = Trainer(model, arguments, train_dataset=data)
trainer.train()
if trainer.is_world_process_zero():
    print("result:", [entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
