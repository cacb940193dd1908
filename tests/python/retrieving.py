"""sentence-transformers' losses for scored pairs, nested sizes and cross-encoders, and decoders as embedders."""

import shutil
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from peers import Embeddings, Peer, Records
from reference import MODELS, Options, load_base
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder import losses as pair_losses
from sentence_transformers.sentence_transformer import losses, modules

NESTED_SIZES = [32, 16, 8]


class ScoredPairs(Embeddings):
    def loss(self, model: Any, batch: Records) -> torch.Tensor:
        sides = [self.whole.preprocess([record[field] for record in batch]) for field in ["sentence1", "sentence2"]]
        loss: torch.Tensor = losses.CoSENTLoss(self.whole)(sides, torch.tensor([it["score"] for it in batch]))
        return loss

    def metrics(self, model: Any, records: Records) -> dict[str, float]:
        from scipy.stats import spearmanr

        sides = [self.whole.encode([record[field] for record in records]) for field in ["sentence1", "sentence2"]]
        cosines = self.whole.similarity_pairwise(*sides)
        return {"spearman": float(spearmanr(cosines, [record["score"] for record in records])[0])}


class Matryoshka(Embeddings):
    def loss(self, model: Any, batch: Records) -> torch.Tensor:
        nested = losses.MatryoshkaLoss(self.whole, losses.MultipleNegativesRankingLoss(self.whole), NESTED_SIZES)
        loss: torch.Tensor = nested([self.features(batch, field) for field in ["anchor", "positive"]], None)
        return loss


class Reranking(Peer):
    def base(self) -> Any:
        """PEFT changes this model in place, so `self.whole` gets its adapter."""
        self.whole: Any = CrossEncoder(str(self.model), device="cpu", model_kwargs={"dtype": "float32"}).eval()
        return self.whole[0].auto_model

    def loss(self, model: Any, batch: Records) -> torch.Tensor:
        columns = [[record[field] for record in batch] for field in batch[0] if field != "label"]
        labels = torch.tensor([float(record.get("label", 0)) for record in batch])
        kind = pair_losses.BinaryCrossEntropyLoss if "label" in batch[0] else pair_losses.MultipleNegativesRankingLoss
        loss: torch.Tensor = kind(self.whole)(columns, labels)
        return loss


def with_tokenizer(model: Any, folder: Path, tokenizer: str) -> Path:
    model.save_pretrained(folder)
    for name in ["tokenizer.json", "tokenizer_config.json"]:
        shutil.copyfile(MODELS / tokenizer / name, folder / name)
    return folder


def cross_encoder(folder: Path) -> Path:
    torch.manual_seed(0)
    model = load_base(hf.AutoModelForSequenceClassification, MODELS / "bert", num_labels=1)
    model.classifier.weight.mul_(30)
    with_tokenizer(model, folder, "bert")
    inputs = ["input_ids", "token_type_ids", "attention_mask"]
    hf.AutoTokenizer.from_pretrained(folder, model_input_names=inputs).save_pretrained(folder)
    return folder


def stacked(folder: Path, source: Path, *further: Any, as_chat: bool = False) -> Path:
    first: Any = modules.Transformer(str(source), max_seq_length=48 if as_chat else None)
    if not as_chat:
        first.modality_config.pop("message", None)
    first.tokenizer.pad_token = first.tokenizer.pad_token or first.tokenizer.eos_token
    prompts: Options = {"query": "what is the answer? ", "document": "the answer is "}
    SentenceTransformer(modules=[first, *further, modules.Normalize()], prompts=prompts).save(str(folder))
    return folder


def like_qwen3_embedding(folder: Path, as_chat: bool = False) -> Path:
    return stacked(folder, MODELS / "qwen3", modules.Pooling(32, "lasttoken"), as_chat=as_chat)


def like_embedding_gemma(folder: Path) -> Path:
    torch.manual_seed(0)
    config = hf.AutoConfig.from_pretrained(MODELS / "gemma3")
    config.use_bidirectional_attention = True
    source = with_tokenizer(load_base(hf.AutoModel, MODELS / "gemma3", config=config), folder / "source", "llama")
    wide = modules.Dense(32, 48, bias=False, activation_function=torch.nn.Identity())
    return stacked(folder / "whole", source, modules.Pooling(32, "mean"), wide, modules.Dense(48, 24))
