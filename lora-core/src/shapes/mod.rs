//! Shape specs: say what a call's arguments must look like, and bind that to an actual call.
//!
//! For a function's own arguments, `#[shapes(..)]` applies the same rules with no allocation. This module serves
//! values that are put together at run time, such as the tensors of a file.
//!
//! ```
//! use lora_core::shapes::{Call, CallSpec, Spec, Value};
//!
//! let spec = CallSpec::new()
//!     .argument("ids", Spec::tensor(["batch", "seq"]))
//!     .argument("labels", Spec::tensor(["batch", "seq"]));
//! let call = Call::new().positional("ids", Value::shape([2, 128])).by_name("labels", Value::shape([2, 127]));
//!
//! let error = spec.bind(&call).unwrap_err();
//! assert_eq!(error.to_string(), "labels: dimension 1 is 127, but seq = 128 from ids");
//! ```

mod bind;
mod call;
pub(crate) mod rules;
mod spec;
mod value;

pub use self::bind::{Binding, Sizes};
pub use self::call::{Call, CallSpec};
pub use self::spec::{Dim, Spec};
pub use self::value::{Structure, Value};
