"""Last-layer Laplace on a pretrained sentiment model. It downloads 270 MB from Hugging Face.

    pip install transformers
    python examples/distilbert_laplace.py

Estimate the curvature on rows from the model's training distribution. The 48 synthetic sentences
here only demonstrate the steps; use several thousand of your own.
"""

from itertools import product

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import errbar.torch as ebt

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

SUBJECTS = ("The film", "The acting", "The script", "The ending")
LABEL_BY_PHRASE = {
    "is a delight from start to finish": 1,
    "is warm, funny and wise": 1,
    "is better than it has any right to be": 1,
    "is slow, but it stays with you": 1,
    "is never dull": 1,
    "is hard to fault": 1,
    "is a tedious mess": 0,
    "is flat and lifeless": 0,
    "is not as clever as it thinks": 0,
    "is handsome but empty": 0,
    "is good for a nap": 0,
    "is easy to forget": 0,
}
TEST_TEXTS = (
    "A wonderful, moving film.",
    "A dull and clumsy film.",
    "The film is two hours long.",
    "Preheat the oven to 180 degrees.",
    "Der Zug fährt um acht Uhr ab.",
    "x = np.zeros((3, 4))",
)


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL)

    def encode_texts(texts):
        return tokenizer(list(texts), padding=True, return_tensors="pt")

    def collate_rows(rows):
        texts, labels = zip(*rows, strict=True)
        return {**encode_texts(texts), "labels": torch.tensor(labels)}

    rows = [
        (f"{subject} {phrase}.", LABEL_BY_PHRASE[phrase])
        for subject, phrase in product(SUBJECTS, LABEL_BY_PHRASE)
    ]
    loader = DataLoader(rows, batch_size=16, collate_fn=collate_rows)
    posterior = ebt.fit(
        model, loader, "laplace", "categorical", subset="last-layer", random_state=0
    )

    test_inputs = encode_texts(TEST_TEXTS)
    dist = posterior.predict_dist(test_inputs)
    with torch.no_grad():
        deterministic_probs = model(**test_inputs).logits.softmax(1)

    print(posterior, end="\n\n")
    print("| text | p(positive), deterministic | p(positive), Laplace | epistemic (nats) |")
    print("|---|---|---|---|")
    for text, *values in zip(
        TEST_TEXTS, deterministic_probs[:, 1], dist.probs[:, 1], dist.epistemic, strict=True
    ):
        print("|", text, *(f"| {value:.3f}" for value in values), "|")


if __name__ == "__main__":
    main()
