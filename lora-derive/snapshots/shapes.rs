fn loss(&self, ids: &Tensor, masks: &[Tensor], beams: usize) -> Result<Tensor> {
    if let ::core::result::Result::Err(error) = ::lora_core::__private::check_shapes(
        ["batch"],
        |sizes| {
            sizes
                .tensors(
                    "ids",
                    &ids,
                    &[
                        ::lora_core::__private::Size::Named("batch"),
                        ::lora_core::__private::Size::Free,
                        ::lora_core::__private::Size::fixed(3),
                    ],
                )?;
            sizes
                .tensors(
                    "masks[0]",
                    &::lora_core::__private::Indexed::element(&masks, 0, "masks")?,
                    &[
                        ::lora_core::__private::Size::Named("batch"),
                        ::lora_core::__private::Size::fixed(self.width),
                    ],
                )?;
            sizes
                .integers(
                    "beams",
                    &beams,
                    ::lora_core::__private::Size::Named("batch"),
                )?;
            ::core::result::Result::Ok(())
        },
    ) {
        return <_ as ::lora_core::__private::Fallible>::failure(error);
    }
    self.run(ids, masks, beams)
}
