//! The requests and replies of models that write no text: embeddings, rerankers and classifiers.

use std::num::NonZeroUsize;

use axum::http::StatusCode;
use base64::Engine;
use serde::Deserialize;
use serde_json::{Value, json};

use super::parameters::{Parameters, must_be};
use super::refusal::Refusal;
use super::reply::new_id;
use super::served::{Kind, Served};
use crate::config::{OneOrMany, TaskName};
use crate::tasks::{Input, Prediction};
use crate::terminal::counted;

const MOST_INPUTS: usize = 2048;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Route {
    Embeddings,
    Rerank,
    Classify,
}

pub(super) struct Asked {
    pub(super) offer: usize,
    /// Whether an input may lose what is past the model's limit.
    may_cut: bool,
    form: Form,
}

enum Form {
    Embeddings {
        dimensions: Option<usize>,
        is_base64: bool,
    },
    /// `documents` is empty unless they are to come back.
    Ranking {
        top: usize,
        documents: Vec<String>,
    },
    Classes(Vec<String>),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Document {
    Bare(String),
    Fields { text: String, text_pair: Option<String> },
    Pair([String; 2]),
}

impl From<Document> for Input {
    fn from(document: Document) -> Self {
        match document {
            Document::Bare(text) => Self::new(&text, None),
            Document::Fields { text, text_pair } => Self::new(&text, text_pair.as_deref()),
            Document::Pair([text, pair]) => Self::new(&text, Some(&pair)),
        }
    }
}

pub(super) fn read(served: &Served, route: Route, body: &[u8]) -> Result<(Vec<Input>, Asked), Refusal> {
    let mut parameters = Parameters::of(body)?;
    let place = served.find(&parameters.require::<String>("model", "a model's name")?)?;
    let offer = &served.offers[place];
    let Kind::Predicting(own) = &offer.kind else { return Err(offer.misused()) };
    let (task, labels) = (own.0.task_name().map(|task| task.like()), own.0.labels());
    let (name, inputs, form): (_, Vec<Input>, _) = match (route, task == Some(TaskName::Embed)) {
        (Route::Embeddings, true) => {
            let texts: OneOrMany<String> = parameters
                .require("input", "a text or a list of texts, since other models' token ids mean nothing here")?;
            let is_base64 = match parameters.take::<String>("encoding_format", "a string")?.as_deref() {
                None | Some("float") => false,
                Some("base64") => true,
                Some(_) => return Err(must_be("encoding_format", r#""float" or "base64""#)),
            };
            let dimensions = parameters.take("dimensions", "a whole number above 0")?.map(NonZeroUsize::get);
            (
                "input",
                texts.into_vec().iter().map(|text| Input::new(text, None)).collect(),
                Form::Embeddings { dimensions, is_base64 },
            )
        }
        (Route::Rerank, false) if task.is_some_and(|task| [TaskName::Regress, TaskName::Rerank].contains(&task)) => {
            let query: String = parameters.require("query", "a text")?;
            let documents: Vec<Document> =
                parameters.require("documents", r#"a list of texts, or of objects with a "text""#)?;
            let mut documents = Vec::from_iter(documents.into_iter().map(|it| Input::from(it).text().to_owned()));
            let inputs = documents.iter().map(|document| Input::new(&query, Some(document))).collect();
            let top = parameters.take("top_n", "a whole number above 0")?.map_or(usize::MAX, NonZeroUsize::get);
            if parameters.flag("return_documents")? == Some(false) {
                documents.clear();
            }
            ("documents", inputs, Form::Ranking { top, documents })
        }
        (Route::Classify, false) => {
            let expected = r#"a text, or a list of texts or of {"text", "text_pair"}"#;
            let listed = match parameters.require("input", expected)? {
                Value::Array(items) => items,
                one => vec![one],
            };
            let documents: Vec<Document> =
                serde_json::from_value(listed.into()).map_err(|_| must_be("input", expected))?;
            let inputs = Vec::from_iter(documents.into_iter().map(Input::from));
            if offer.usage.has_pairs && inputs.iter().any(|input| input.pair().is_none()) {
                return Err(must_be(
                    "input",
                    r#"a list of {"text", "text_pair"}, since this model was trained on pairs"#,
                ));
            }
            ("input", inputs, Form::Classes(labels.to_vec()))
        }
        _ => return Err(offer.misused()),
    };
    if !(1..=MOST_INPUTS).contains(&inputs.len()) {
        return Err(must_be(name, &format!("from 1 to {MOST_INPUTS} texts")));
    }
    // Cohere's and Jina's rerankers cut a long document, and OpenAI's embeddings refuse it.
    let may_cut = parameters.flag("truncate")?.unwrap_or(route == Route::Rerank);
    parameters.refuse_the_rest(&json!({"rank_fields": ["text"], "max_chunks_per_doc": 1, "priority": 0}))?;
    Ok((inputs, Asked { offer: place, may_cut, form }))
}

impl Asked {
    pub(super) fn reply(self, model: &str, predictions: &[Prediction], tokens: usize) -> Result<Value, Refusal> {
        if let Some((index, cut)) = predictions.iter().enumerate().find(|(_, it)| it.lost_tokens() > 0 && !self.may_cut)
        {
            let why = format!(
                "input {index} is {} past the model's limit; split it, or send \"truncate\": true",
                counted(cut.lost_tokens(), "token")
            );
            return Err(Refusal::new(StatusCode::BAD_REQUEST, "context_length_exceeded", why));
        }
        let mut reply = json!({"id": new_id(""), "object": "list", "model": model, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}});
        let each = predictions.iter().enumerate();
        match self.form {
            Form::Embeddings { dimensions, is_base64 } => {
                let entry = |(index, prediction): (usize, &Prediction)| {
                    let vector = shortened(prediction.embedding().unwrap_or_default(), dimensions)?;
                    let vector = if is_base64 {
                        let bytes = Vec::from_iter(vector.iter().flat_map(|value| value.to_le_bytes()));
                        json!(base64::engine::general_purpose::STANDARD.encode(bytes))
                    } else {
                        json!(vector)
                    };
                    Ok(json!({"object": "embedding", "index": index, "embedding": vector}))
                };
                reply["data"] = each.map(entry).collect::<Result<_, Refusal>>()?;
            }
            Form::Ranking { top, documents } => {
                let mut ranked =
                    Vec::from_iter(each.map(|(index, it)| (index, f64::from(it.value().unwrap_or_default()))));
                ranked.sort_by(|left, right| right.1.total_cmp(&left.1));
                let result = |(index, value): (usize, f64)| {
                    let mut result = json!({"index": index, "relevance_score": 1.0 / (1.0 + (-value).exp())});
                    documents.get(index).into_iter().for_each(|text| result["document"] = json!({ "text": text }));
                    result
                };
                reply["results"] = ranked.into_iter().take(top).map(result).collect();
            }
            Form::Classes(labels) => {
                let entry = |(index, prediction): (usize, &Prediction)| {
                    let mut entry = prediction.to_json(&labels);
                    entry["index"] = index.into();
                    entry
                };
                reply["data"] = each.map(entry).collect();
            }
        }
        Ok(reply)
    }
}

/// The first dimensions, scaled to the length of the whole, which is 1 for most models.
fn shortened(vector: &[f32], dimensions: Option<usize>) -> Result<Vec<f32>, Refusal> {
    let kept = vector.get(..dimensions.unwrap_or(vector.len()));
    let kept = kept.ok_or_else(|| must_be("dimensions", &format!("at most {}", vector.len())))?;
    let length = |values: &[f32]| values.iter().map(|value| value * value).sum::<f32>().sqrt().max(f32::MIN_POSITIVE);
    let scale = length(vector) / length(kept);
    Ok(kept.iter().map(|value| value * scale).collect())
}
