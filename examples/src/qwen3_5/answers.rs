//! How Qwen3.5 and Qwen3-Coder write their tool calls.

use lora_core::declare::{AnswerSyntax, CallSyntax};

lora_core::answer_syntax!(AnswerSyntax::of_templates_with(&["<function=", "<parameter="]).call(
    "<tool_call>",
    CallSyntax::Tagged {
        function: ["<function=", ">", "</function>"],
        parameter: ["<parameter=", ">", "</parameter>"]
    },
    "</tool_call>"
));
