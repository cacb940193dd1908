"""Each task as transformers, sentence-transformers and the usual scorers do it."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from PIL import Image
from reference import IGNORED, Options, load_base

Records = Sequence[Options]


def read_records(path: Path) -> list[Options]:
    """JSON Lines, a CoNLL file, a folder of clips or a folder of CLASS/image, in the order that the command has."""
    if path.suffix == ".conll":
        lines = "\n".join(line.strip() for line in path.read_text().split("\n"))
        sentences = [[line.split("\t") for line in text.split("\n")] for text in lines.strip().split("\n\n")]
        return [{"tokens": [row[0] for row in rows], "tags": [row[-1] for row in rows]} for rows in sentences]
    if path.is_file():
        return [json.loads(line) for line in path.read_text().splitlines()]
    if (path / "metadata.jsonl").exists():
        return [{**it, "path": path / it["file_name"]} for it in read_records(path / "metadata.jsonl")]
    return [{"path": file, "label": file.parent.name} for file in sorted(path.glob("*/*.png"))]


def batches(records: Records, size: int) -> list[Records]:
    return [records[start : start + size] for start in range(0, len(records), size)]


def padded(rows: Sequence[list[int]], value: int) -> torch.Tensor:
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, value)


class Peer:
    """One task on one checkpoint, with the classes of `records`."""

    kind: Any = hf.AutoModelForSequenceClassification
    # What PEFT's config needs for it.
    adapter: Options = {"task_type": "SEQ_CLS"}

    def __init__(self, model: Path | str, records: Records, max_len: int | None = None) -> None:
        self.model, self.labels = model, self.labels_of(records)
        self.tokenizing = {"padding": True, "return_tensors": "pt", "truncation": bool(max_len), "max_length": max_len}
        self.prepare: Any = self.preprocessor()

    def preprocessor(self) -> Any:
        tokenizer: Any = hf.AutoTokenizer.from_pretrained(self.model)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return tokenizer

    def labels_of(self, records: Records) -> list[str]:
        return []

    def base(self) -> Any:
        head = {"num_labels": len(self.labels), "ignore_mismatched_sizes": True} if self.labels else {}
        return load_base(self.kind, self.model, **head)

    def inputs(self, batch: Records) -> Options:
        raise NotImplementedError

    def loss(self, model: Any, batch: Records) -> torch.Tensor:
        loss: torch.Tensor = model(**self.inputs(batch)).loss
        return loss

    def metrics(self, model: Any, records: Records) -> dict[str, float]:
        return {}


class Classes(Peer):
    def labels_of(self, records: Records) -> list[str]:
        return sorted({record["label"] for record in records})

    def base(self) -> Any:
        model = super().base()
        # A decoder cannot find a padded text's last token without it.
        if hasattr(self.prepare, "pad_token_id"):
            model.config.pad_token_id = self.prepare.pad_token_id
        return model

    def targets(self, batch: Records) -> torch.Tensor:
        return torch.tensor([self.labels.index(record["label"]) for record in batch])

    def inputs(self, batch: Records) -> Options:
        texts = [[record[field] for record in batch] for field in ["text", "text_pair"] if field in batch[0]]
        has_types = hf.AutoConfig.from_pretrained(self.model).model_type == "bert"
        return {
            **self.prepare(*texts, **self.tokenizing, return_token_type_ids=has_types),
            "labels": self.targets(batch),
        }

    def metrics(self, model: Any, records: Records) -> dict[str, float]:
        from sklearn.metrics import accuracy_score, f1_score

        wanted, given = self.targets(records), self.decided(model(**self.inputs(records)).logits)
        return {"accuracy": accuracy_score(wanted, given), "f1": f1_score(wanted, given, average="macro")}

    def decided(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.argmax(dim=1)


class Labels(Classes):
    def labels_of(self, records: Records) -> list[str]:
        return sorted({label for record in records for label in record["labels"]})

    def targets(self, batch: Records) -> torch.Tensor:
        return torch.tensor([[float(label in record["labels"]) for label in self.labels] for record in batch])

    def decided(self, logits: torch.Tensor) -> torch.Tensor:
        return (logits > 0).float()


class Numbers(Classes):
    def labels_of(self, records: Records) -> list[str]:
        return ["LABEL_0"]

    def targets(self, batch: Records) -> torch.Tensor:
        return torch.tensor([float(record["label"]) for record in batch])

    def metrics(self, model: Any, records: Records) -> dict[str, float]:
        from scipy.stats import pearsonr, spearmanr

        sides = self.targets(records), model(**self.inputs(records)).logits[:, 0]
        return {"pearson": float(pearsonr(*sides)[0]), "spearman": float(spearmanr(*sides)[0])}


class Images(Classes):
    kind = hf.AutoModelForImageClassification
    adapter = {"modules_to_save": ["classifier"]}

    def preprocessor(self) -> Any:
        processors: Any = hf.AutoImageProcessor
        return processors.from_pretrained(self.model)

    def inputs(self, batch: Records) -> Options:
        images = [Image.open(record["path"]).convert("RGB") for record in batch]
        return {**self.prepare(images, return_tensors="pt"), "labels": self.targets(batch)}


class Tags(Peer):
    kind = hf.AutoModelForTokenClassification
    # Without it, PEFT's all-linear takes a tagger's head and then fails.
    adapter = {"task_type": "TOKEN_CLS", "modules_to_save": ["classifier"]}

    def labels_of(self, records: Records) -> list[str]:
        return sorted({tag for record in records for tag in record["tags"]})

    def inputs(self, batch: Records) -> Options:
        # What `add_prefix_space` does, which not every class of tokenizer takes.
        space = " " if "ByteLevel" in str(self.prepare.backend_tokenizer.pre_tokenizer) else ""
        words = [[space + word for word in record["tokens"]] for record in batch]
        encoded = self.prepare(words, is_split_into_words=True, **self.tokenizing)
        labels = torch.full_like(encoded.input_ids, IGNORED)
        for row, record in enumerate(batch):
            for word, tag in enumerate(record["tags"]):
                if span := encoded.word_to_tokens(row, word):
                    labels[row, span.start] = self.labels.index(tag)
        return {**encoded, "labels": labels}

    def metrics(self, model: Any, records: Records) -> dict[str, float]:
        from seqeval.metrics import f1_score

        sides: list[list[list[str]]] = [[], []]
        for inputs in map(self.inputs, batches(records, 16)):
            for side, ids in zip(sides, [inputs["labels"], model(**inputs).logits.argmax(dim=2)], strict=True):
                kept = zip(ids, inputs["labels"] != IGNORED, strict=True)
                side += [[self.labels[tag] for tag in tags[is_word]] for tags, is_word in kept]
        return {"f1": float(f1_score(*sides))}


class Embeddings(Peer):
    adapter = {"task_type": "FEATURE_EXTRACTION"}

    def base(self) -> Any:
        """PEFT changes this model in place, so `self.whole` gets its adapter."""
        from sentence_transformers import SentenceTransformer

        self.whole: Any = SentenceTransformer(str(self.model), device="cpu", model_kwargs={"dtype": "float32"}).eval()
        self.whole.max_seq_length = self.tokenizing["max_length"] or self.whole.max_seq_length
        return self.whole[0].auto_model

    def features(self, batch: Records, field: str) -> Any:
        prompt = self.whole.prompts.get("query" if field == "anchor" else "document") or None
        return self.whole.preprocess([record[field] for record in batch], prompt=prompt)

    def vectors(self, batch: Records, field: str) -> torch.Tensor:
        return torch.nn.functional.normalize(self.whole(self.features(batch, field))["sentence_embedding"])

    def loss(self, model: Any, batch: Records) -> torch.Tensor:
        from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

        fields = [field for field in ["positive", "negative"] if field in batch[0]]
        passages = [record[field] for field in fields for record in batch]
        belongs = {(record["anchor"], record[field]) for record in batch for field in ["anchor", "positive"]}
        is_hidden = torch.tensor([[(it["anchor"], text) in belongs for text in passages] for it in batch])
        if not is_hidden.fill_diagonal_(False).any():
            ranking: Any = MultipleNegativesRankingLoss(self.whole)
            loss: torch.Tensor = ranking([self.features(batch, field) for field in ["anchor", *fields]], None)
            return loss
        # The same loss, in which neither a repeated positive nor the anchor itself is a negative.
        scores = 20 * self.vectors(batch, "anchor") @ torch.cat([self.vectors(batch, field) for field in fields]).T
        return torch.nn.functional.cross_entropy(scores.masked_fill(is_hidden, -torch.inf), torch.arange(len(batch)))

    def metrics(self, model: Any, records: Records) -> dict[str, float]:
        passages = sorted({it[field] for it in records for field in ["positive", "negative"] if field in it})
        anchors = torch.cat([self.vectors(batch, "anchor") for batch in batches(records, 32)])
        corpus = torch.cat([self.vectors(it, "text") for it in batches([{"text": text} for text in passages], 16)])
        scores = anchors @ corpus.T
        own = scores[range(len(records)), [passages.index(record["positive"]) for record in records]]
        belongs = {(record["anchor"], record[field]) for record in records for field in ["anchor", "positive"]}
        is_rival = torch.tensor([[(it["anchor"], text) not in belongs for text in passages] for it in records])
        ranks = 1 + ((scores >= own[:, None]) & is_rival).sum(dim=1).double()
        return {"recall_at_1": (ranks == 1).double().mean().item(), "mrr": (1 / ranks).mean().item()}


class TextToText(Peer):
    kind: Any = hf.AutoModelForSeq2SeqLM
    adapter: Options = {"task_type": "SEQ_2_SEQ_LM"}
    reference = "completion"

    def source(self, batch: Records) -> Options:
        return dict(self.prepare([record["prompt"] for record in batch], **self.tokenizing))

    def inputs(self, batch: Records) -> Options:
        labels = self.prepare(
            [record["completion"] for record in batch], **{**self.tokenizing, "padding": False, "return_tensors": None}
        )
        return {**self.source(batch), "labels": padded(labels.input_ids, IGNORED)}

    def answers(self, model: Any, records: Records, max_tokens: int, **options: Any) -> list[str]:
        written = (
            model.generate(**self.source(it), max_new_tokens=max_tokens, do_sample=False, **options)
            for it in batches(records, 16)
        )
        return [
            text
            for ids in written
            for text in self.prepare.batch_decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        ]


class Speech(TextToText):
    """For English."""

    kind = hf.AutoModelForSpeechSeq2Seq
    adapter = {}
    reference = "text"

    def __init__(self, model: Path | str, records: Records, max_len: int | None = None) -> None:
        super().__init__(model, records, max_len)
        self.extractor: Any = hf.WhisperFeatureExtractor.from_pretrained(model)

    def source(self, batch: Records) -> Options:
        import soundfile
        import soxr

        rate = self.extractor.sampling_rate
        clips = [soundfile.read(record["path"], dtype="float32", always_2d=True) for record in batch]
        sounds = [soxr.resample(sound.mean(axis=1), own_rate, rate) for sound, own_rate in clips]
        return dict(self.extractor(sounds, sampling_rate=rate, return_tensors="pt"))

    def inputs(self, batch: Records) -> Options:
        start = self.prepare.convert_tokens_to_ids(["<|en|>", "<|transcribe|>", "<|notimestamps|>"])
        texts = self.prepare([record["text"] for record in batch], add_special_tokens=False).input_ids
        return {
            **self.source(batch),
            "labels": padded([[*start, *ids, self.prepare.eos_token_id] for ids in texts], IGNORED),
        }

    def answers(self, model: Any, records: Records, max_tokens: int, **options: Any) -> list[str]:
        return [text.strip() for text in super().answers(model, records, max_tokens, **{"language": "en", **options})]
