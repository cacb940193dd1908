//! What a language model learns from its records.

mod answers;
mod distill;
mod dpo;
mod groups;
mod grpo;
mod kto;
mod objective;
mod reference;
mod sft;

pub(super) use self::answers::Judged;
pub use self::answers::{Answers, chosen_and_rejected};
pub(crate) use self::groups::Group;
pub use self::objective::{Objective, ObjectiveEntry, Records, TrainingObjective};
pub(crate) use self::reference::Reference;
