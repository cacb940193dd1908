//! How the families of this layout write their reasoning and their tool calls. Qwen's and SmolLM3's is the usual syntax.

use lora_core::answer_syntax;
use lora_core::declare::{AnswerSyntax, CallSyntax};

// Llama 3.1 and later.
answer_syntax!(
    AnswerSyntax::of_templates_with(&["<|start_header_id|>", "ipython"])
        .call("", CallSyntax::Json("parameters"), "")
        .ending_at("<|eom_id|>")
);

// Mistral up to Nemo, and since then.
answer_syntax!(AnswerSyntax::of_templates_with(&["[TOOL_CALLS]"]).call("[TOOL_CALLS]", CallSyntax::JsonList, ""));
answer_syntax!(AnswerSyntax::of_templates_with(&["[TOOL_CALLS]", "[ARGS]"]).thought("[THINK]", "[/THINK]").call(
    "[TOOL_CALLS]",
    CallSyntax::NameAndJson("[ARGS]"),
    ""
));

// Phi-4-mini.
answer_syntax!(AnswerSyntax::of_templates_with(&["<|/tool|>"]).call(
    "<|tool_call|>",
    CallSyntax::JsonList,
    "<|/tool_call|>"
));
