impl TrainingObjective for Simpo {}
::lora_core::__private::inventory::submit! {
    ::lora_core::__private::ObjectiveEntry::declared:: < Simpo > ("simpo")
}
