//! The format as Python for PEFT, for a model card.

use super::plain::ROUND_BREAK;
use crate::config::{Format, LoraConfig, Usage};

/// Loads the adapter in `folder` and asks it, if it writes text. `has_towers` tells that its tensors are named as in a model
/// that also sees.
pub(crate) fn python_snippet(config: &LoraConfig, usage: &Usage, has_towers: bool) -> Option<String> {
    let class = match config.task_type.as_deref()? {
        "CAUSAL_LM" if has_towers => "AutoModelForImageTextToText",
        "CAUSAL_LM" => "AutoModelForCausalLM",
        "SEQ_2_SEQ_LM" => "AutoModelForSeq2SeqLM",
        _ => return None,
    };
    let has_encoder = class.ends_with("Seq2SeqLM");
    let is_gguf = config.base_model.as_deref().is_some_and(|base| base.to_lowercase().ends_with(".gguf"));
    let (given, base) = match is_gguf {
        true => ("`folder`, and as `base` the model that the GGUF file was made from", ""),
        false => ("`folder`", "base = config.base_model_name_or_path\n"),
    };
    let grow = match config.trainable_tokens.is_empty() {
        true => "",
        false => "model.resize_token_embeddings(max(len(tokenizer), model.get_input_embeddings().num_embeddings))\n",
    };
    let system = usage.system.as_deref().filter(|_| usage.has_system || !usage.is_plain());
    let thinking =
        usage.thinking.map_or("", |it| if it { ", enable_thinking=True" } else { ", enable_thinking=False" });
    let inputs = if usage.has_images {
        with_image(usage, system, thinking)
    } else if usage.is_plain() || has_encoder {
        let before = system.map(|system| literal(&format!("{system}{ROUND_BREAK}")) + " + ").unwrap_or_default();
        let after = Some(usage.ended("")).filter(|it| !it.is_empty()).map(|it| format!(" + {}", literal(&it)));
        format!("inputs = tokenizer({before}prompt{}, return_tensors=\"pt\")", after.unwrap_or_default())
    } else {
        let system = system.map(|system| format!("{{\"role\": \"system\", \"content\": {}}}, ", literal(system)));
        let otherwise = if usage.format.is_some() {
            ""
        } else {
            " if tokenizer.chat_template else tokenizer(prompt, return_tensors=\"pt\")"
        };
        format!(
            "messages = [{}{{\"role\": \"user\", \"content\": prompt}}]\n\
             inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True{thinking}, return_tensors=\"pt\"){otherwise}",
            system.unwrap_or_default()
        )
    };
    // A template may close an answer with a token that neither the model nor the tokenizer names.
    let ended = match usage.has_images {
        true => {
            r#"processor.apply_chat_template([*messages, {"role": "assistant", "content": [{"type": "text", "text": "?"}]}])"#
        }
        false => r#"tokenizer.apply_chat_template([*messages, {"role": "assistant", "content": "?"}], tokenize=False)"#,
    };
    let closer = match usage.format == Some(Format::Chat) && !has_encoder {
        true => format!(
            "ended = {ended}\n\
             stops += [it for it in tokenizer.encode(ended.rpartition(\"?\")[2], add_special_tokens=False) if it in tokenizer.added_tokens_decoder][:1]\n"
        ),
        false => String::new(),
    };
    let json = if usage.processor_settings.is_empty() { "" } else { "import json\n" };
    let (image, processor, arguments) = match usage.has_images {
        true => (", and an `image` of Pillow's", "AutoProcessor, ", "**inputs"),
        false => ("", "", "input_ids=inputs.input_ids"),
    };
    let (prompt, new) = (literal(&usual_prompt(usage)), if has_encoder { "" } else { ", inputs.input_ids.shape[1] :" });
    Some(format!(
        r#"
This asks it as it was trained, given its {given}{image}:

```python
{json}from pathlib import Path
from peft import PeftConfig, PeftModel
from transformers import {processor}AutoTokenizer, {class}

prompt = {prompt}

config = PeftConfig.from_pretrained(folder)
{base}revision, template = config.revision or "main", Path(folder, "chat_template.jinja")
tokenizer = AutoTokenizer.from_pretrained(folder if Path(folder, "tokenizer_config.json").exists() else base, revision=revision)
if template.exists():
    tokenizer.chat_template = template.read_text(encoding="utf-8")
model = {class}.from_pretrained(base, revision=revision, dtype="float32")
{grow}model = PeftModel.from_pretrained(model, folder)

{inputs}
stops = model.generation_config.eos_token_id
stops = [it for it in [*(stops if isinstance(stops, list) else [stops]), tokenizer.eos_token_id] if it is not None]
{closer}output = model.generate({arguments}, eos_token_id=stops, max_new_tokens=256, do_sample=False)
answer = tokenizer.decode(output[0{new}], skip_special_tokens=True)
print(answer)
```
"#
    ))
}

fn with_image(usage: &Usage, system: Option<&str>, thinking: &str) -> String {
    let text = |text: &str| format!(r#"{{"type": "text", "text": {text}}}"#);
    let system = system.map(|system| format!(r#"{{"role": "system", "content": [{}]}}, "#, text(&literal(system))));
    let settings = match usage.processor_settings.is_empty() {
        true => String::new(),
        false => format!(", **json.loads({})", literal(&serde_json::json!(usage.processor_settings).to_string())),
    };
    format!(
        r#"processor = AutoProcessor.from_pretrained(base, revision=revision)
processor.tokenizer = tokenizer
if template.exists():
    processor.chat_template = tokenizer.chat_template
messages = [{}{{"role": "user", "content": [{{"type": "image"}}, {}]}}]
text = processor.apply_chat_template(messages, add_generation_prompt=True{thinking})
inputs = processor(text=text, images=[image], add_special_tokens=False, return_tensors="pt"{settings})"#,
        system.unwrap_or_default(),
        text("prompt")
    )
}

/// A prompt of the form that the records' columns made.
fn usual_prompt(usage: &Usage) -> String {
    let columns = usage.prompt_field.as_deref().filter(|names| names.contains(','));
    let lines =
        columns.map(|names| Vec::from_iter(names.split(',').map(|name| format!("{}: ...", name.trim()))).join("\n"));
    usage.prompt_template.clone().or(lines).or(usage.instruction.clone()).unwrap_or_else(|| "Your question".to_owned())
}

/// It can end neither the string nor the block of code, and holds no tag.
fn literal(text: &str) -> String {
    serde_json::Value::from(text).to_string().replace('`', r"\u0060").replace('<', r"\u003c")
}
