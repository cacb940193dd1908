//! How Gemma 4 writes its reasoning and its tool calls.

use lora_core::declare::{AnswerSyntax, CallSyntax};

lora_core::answer_syntax!(
    AnswerSyntax::of_templates_with(&["<|turn>", "<|tool_call>"])
        .thought("<|channel>thought\n", "\n<channel|>")
        .call("<|tool_call>", CallSyntax::Quoted { before_name: "call:", quote: "<|\"|>" }, "<tool_call|>")
        .ending_at("<|tool_response>")
);
