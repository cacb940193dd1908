#[automatically_derived]
impl<T> ::lora_core::LoraModel for Block<T>
where
    Vec<T>: ::lora_core::LoraModel,
{
    fn visit(&self, visitor: &mut ::lora_core::Visitor<'_>) -> ::lora_core::Result<()> {
        ::lora_core::__private::walk(&self.up)
            .visit_renamed(visitor, "mlp.up", "mlp.up", &self.up)?;
        ::lora_core::__private::walk(&self.inner).visit(visitor, "", &self.inner)?;
        ::core::result::Result::Ok(())
    }
    fn visit_mut(
        &mut self,
        visitor: &mut ::lora_core::VisitorMut<'_>,
    ) -> ::lora_core::Result<()> {
        ::lora_core::__private::walk(&self.up)
            .visit_mut(visitor, "mlp.up", &mut self.up)?;
        ::lora_core::__private::walk(&self.inner)
            .visit_mut(visitor, "", &mut self.inner)?;
        ::core::result::Result::Ok(())
    }
    ::lora_core::__duplicate_if_clone!();
}
#[automatically_derived]
impl lora::LoraModel for Mlp {
    fn visit(&self, visitor: &mut lora::Visitor<'_>) -> lora::Result<()> {
        match self {
            Self::Identity { .. } => {}
            Self::Dense { 0: field0, .. } => {
                lora::__private::walk(&*field0).visit(visitor, "", &*field0)?;
            }
            Self::Experts { gate: field0, .. } => {
                lora::__private::walk(&*field0).visit(visitor, "gate", &*field0)?;
            }
        }
        ::core::result::Result::Ok(())
    }
    fn visit_mut(&mut self, visitor: &mut lora::VisitorMut<'_>) -> lora::Result<()> {
        match self {
            Self::Identity { .. } => {}
            Self::Dense { 0: field0, .. } => {
                lora::__private::walk(&*field0).visit_mut(visitor, "", &mut *field0)?;
            }
            Self::Experts { gate: field0, .. } => {
                lora::__private::walk(&*field0)
                    .visit_mut(visitor, "gate", &mut *field0)?;
            }
        }
        ::core::result::Result::Ok(())
    }
    lora::__duplicate_if_clone!();
}
