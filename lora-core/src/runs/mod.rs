//! A whole run from its settings, as `lora train` does it.

mod file;
mod job;
mod loading;
mod machine;
mod migration;
mod new_adapter;
mod numbers;
mod prepare;
mod samples;
mod settings;
mod spec;
mod sweep;
mod teaching;

pub use self::job::Trained;
pub(crate) use self::job::{Job, examples};
pub(crate) use self::loading::{data_warnings, load_by, open};
pub(crate) use self::machine::{DeviceName, Machine};
pub(crate) use self::numbers::Numbers;
pub(crate) use self::prepare::Checked;
pub(crate) use self::settings::{Purpose, Rewards, Sources, rows};
pub use self::spec::RunSpec;
pub(crate) use self::sweep::Sweep;
pub use self::sweep::{Swept, Trial};
pub(crate) use self::teaching::{TeacherFiles, Teaching};
