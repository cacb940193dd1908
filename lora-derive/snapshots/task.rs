impl TrainingTask for Qa {}
::lora_core::__private::inventory::submit! {
    ::lora_core::__private::TaskEntry::declared:: < Qa > ("qa", & ["embed"])
}
::lora_core::__private::inventory::submit! {
    ::lora_core::__private::TaskEntry::declared:: < Qa > ("qa", & []).head()
}
