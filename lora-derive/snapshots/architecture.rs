impl Architecture for Qwen2 {}
::lora_core::__private::inventory::submit! {
    ::lora_core::ArchEntry::declared:: < Qwen2 > ("qwen2", & ["llama"])
}
