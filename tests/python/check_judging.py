"""Compares scores, class weights, the repetition penalty and event files with the Python tools that people use.

Usage: python tests/python/check_judging.py PATH_TO_LORA
"""

import json
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers as hf
from make_text_scores import scores
from reference import MODELS, Lora, load_decoder, write_lines
from sklearn import metrics
from sklearn.utils.class_weight import compute_class_weight
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def text_scores(lora: Lora, work: Path) -> None:
    compare_scores(lora, work, [f"the cat, {n} a dog and a {'big ' * n}mat." for n in range(6)])


def other_scripts(lora: Lora, work: Path) -> None:
    compare_scores(lora, work, [f"港口很{'忙' * n}，мой порт" for n in range(3)] * 2)


def compare_scores(lora: Lora, work: Path, references: list[str]) -> None:
    records = [{"prompt": f"{n}:", "completion": text} for n, text in enumerate(references)]
    data, out = write_lines(work / "pairs.jsonl", records), work / "pairs"
    training = ["--target", "all-linear,lm_head", "--lr", 0.01, "--steps", 30, "--separator", " "]
    lora.run("train", "--model", MODELS / "qwen3", "--data", data, "--out", out, *training)
    flags = ["--adapter", out, "--data", data, "--max-tokens", 24]
    found = lora.json("eval", *flags, "--generate", "--compare-base", "--out", work / "answers.jsonl")
    answered = [json.loads(line) for line in (work / "answers.jsonl").read_text().split("\n")[:-1]]
    assert [it["generated"] for it in lora.json("generate", *flags)] == [it["generated"] for it in answered]
    for own, key in [(found, "generated"), (found["base"], "base_generated")]:
        expected = scores([it[key] for it in answered], references)
        for name in ["exact_match", "rouge_l", "bleu"]:
            assert abs(own[name] - expected[name]) < 1e-9, (name, own, expected)
    assert found["bleu"] > found["base"]["bleu"] + 10, found


def classes(lora: Lora, work: Path) -> None:
    names = ["ham", "other", "spam"]
    truths = [0, 0, 0, 0, 0, 0, 1, 2, 2, 0, 1, 0]
    records = [{"text": f"a {'cat ' * row}dog", "label": names[truth]} for row, truth in enumerate(truths)]
    data = write_lines(work / "texts.jsonl", records)
    train = ["train", "--model", MODELS / "bert", "--data", data, "--lr", 0.01, "--no-shuffle"]
    lora.run(*train, "--out", work / "start", "--steps", 0)
    logits = torch.tensor([it["logits"] for it in lora.json("predict", "--adapter", work / "start", "--data", data)])
    balanced = compute_class_weight("balanced", classes=torch.arange(3).numpy(), y=truths).tolist()
    held_out = write_lines(work / "held.jsonl", [{**it, "text": f"{it['text']} bird"} for it in records])
    for flag, weights in [("spam=4,ham=0.5", [0.5, 1, 4]), ("balanced", balanced)]:
        weighted = ["--class-weights", flag, "--batch-size", 3, "--grad-accum", 3, "--eval-data", held_out]
        lora.run(*train, "--out", work / "run", "--overwrite", "--steps", 6, *weighted)
        steps = [json.loads(line) for line in (work / "run" / "metrics.jsonl").read_text().splitlines()]
        expected = torch.nn.functional.cross_entropy(logits[:9], torch.tensor(truths[:9]), torch.tensor(weights))
        assert abs(steps[0]["loss"] - expected.item()) < 1e-5, (flag, steps[0], expected)

    predictions = lora.json("predict", "--adapter", work / "run", "--data", data)
    for it in predictions:
        probabilities = torch.tensor([it["probabilities"][name] for name in names])
        assert torch.allclose(probabilities, torch.tensor(it["logits"]).softmax(0))
    predicted = [names.index(it["label"]) for it in predictions]
    found = lora.json("eval", "--adapter", work / "run", "--data", data)
    assert found["confusion"] == metrics.confusion_matrix(truths, predicted).tolist()
    assert abs(found["f1"] - metrics.f1_score(truths, predicted, average="macro")) < 1e-9
    columns = metrics.precision_recall_fscore_support(truths, predicted)
    for key, column in zip(["precision", "recall", "f1", "count"], columns, strict=True):
        assert all(abs(found["classes"][name][key] - column[row]) < 1e-9 for row, name in enumerate(names)), key

    events = EventAccumulator(str(work / "run")).Reload()
    before = lora.json("eval", "--adapter", work / "start", "--data", held_out)
    logged = [{"step": 0, "eval_loss": before["loss"], "eval_f1": before["f1"]}, *steps]
    tags = {"train/loss": "loss", "train/learning_rate": "lr", "eval/loss": "eval_loss", "eval/f1": "eval_f1"}
    for tag, key in tags.items():
        for event, step in zip(events.Scalars(tag), [step for step in logged if key in step], strict=True):
            assert event.step == step["step"] and abs(event.value - step[key]) < 1e-5, (tag, event, step)


def repetition_penalty(lora: Lora, work: Path) -> None:
    folder = shutil.copytree(MODELS / "qwen3", work / "model")
    config = folder / "generation_config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), "repetition_penalty": 1.3}))
    tokenizer, model, texts = hf.AutoTokenizer.from_pretrained(folder), load_decoder(folder), set()
    ids = tokenizer("the cat", return_tensors="pt").input_ids
    for penalty in [None, 1.0]:
        given = {} if penalty is None else {"repetition_penalty": penalty}
        tokens = model.generate(ids, max_new_tokens=30, do_sample=False, **given)[0, ids.shape[1] :]
        flags = ["--raw", "--max-tokens", 30, *([] if penalty is None else ["--repetition-penalty", penalty])]
        text = lora.json("generate", "--model", folder, "--prompt", "the cat", *flags)["text"]
        assert text == str(tokenizer.decode(tokens, skip_special_tokens=True)).rstrip("\ufffd"), (penalty, text)
        texts.add(text)
    assert len(texts) == 2


def main() -> None:
    warnings.simplefilter("ignore")
    for check in [text_scores, other_scripts, classes, repetition_penalty]:
        with tempfile.TemporaryDirectory() as work:
            check(Lora(Path(sys.argv[1])), Path(work))
        print(f"ok   {check.__name__}", flush=True)


if __name__ == "__main__":
    main()
