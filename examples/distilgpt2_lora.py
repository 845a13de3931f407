"""An uncertainty for each token, from Laplace over LoRA adapters. It downloads 350 MB.

    pip install transformers peft
    python examples/distilgpt2_lora.py

The adapters are fine-tuned on 2,048 tokens of Python's documentation, which ships with Python.
"""

from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import errbar.torch as ebt

MODEL = "distilbert/distilgpt2"
LENGTH, TRAINING_ROW_COUNT, TEST_ROW_COUNT = 32, 64, 12
SENTENCE = "The return statement leaves the current function call with a bowl of warm soup."


def train_adapters(model: torch.nn.Module, tokens: torch.Tensor) -> None:
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 3e-3)
    for _ in range(3):
        for rows in tokens.split(4):
            optimizer.zero_grad()
            model(input_ids=rows, labels=rows).loss.backward()
            optimizer.step()


def main() -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    adapters = LoraConfig(task_type="CAUSAL_LM", r=4, fan_in_fan_out=True)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), adapters).eval()
    text = " ".join(" ".join(topics.values()).split())
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    rows = tokens.unfold(0, LENGTH, LENGTH)
    rows = rows[torch.randperm(len(rows))]
    training, test = rows[:TRAINING_ROW_COUNT], rows[-TEST_ROW_COUNT:]

    @torch.no_grad()
    def compute_loss() -> float:
        return model(input_ids=test, labels=test).loss.item()

    losses = {"Pretrained": compute_loss()}
    train_adapters(model, training)
    losses["With the adapters"] = compute_loss()

    # As in Hugging Face's loss, the labels are the inputs, and position t predicts token t + 1.
    posterior = ebt.fit(model, {"input_ids": training, "labels": training}, random_state=0)
    losses["With Laplace"] = posterior.predict_dist({"input_ids": test}).compute_nll(test)

    print(posterior, "\n\n| | test NLL per token |\n|---|---|")
    for name, loss in losses.items():
        print(f"| {name} | {loss:.3f} |")
    inputs = tokenizer(SENTENCE, return_tensors="pt")
    dist = posterior.predict_dist(inputs)
    print("\n| after the token | aleatoric (nats) | epistemic (nats) |\n|---|---|---|")
    for token, aleatoric, epistemic in zip(
        inputs["input_ids"][0], dist.aleatoric[0], dist.epistemic[0], strict=True
    ):
        print(f"| {tokenizer.decode(token).strip()} | {aleatoric:.2f} | {epistemic:.3f} |")


if __name__ == "__main__":
    main()
