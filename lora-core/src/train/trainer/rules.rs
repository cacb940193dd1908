//! The checks that follow from the rules of the trainer's settings.

use crate::error::{Error, Result};
use crate::setting::{EVAL_DATA, EVAL_SPLIT, Row, Rule};

pub(super) fn check(row: &Row, value: &str, has_held_out: bool, has_folder: bool) -> Result<()> {
    let fault = row.rules.iter().find_map(|rule| match rule {
        Rule::NotNegative if !value.parse().is_ok_and(|number: f64| number.is_finite() && number >= 0.0) => {
            Some(format!("is {value}; it must be a number, 0 or more"))
        }
        Rule::AtLeastOne if value == "0" => Some("is 0; it must be at least 1".to_owned()),
        Rule::StepsOrShare if value.parse().is_ok_and(|number: f64| number > 1.0 && number.fract() != 0.0) => {
            Some(format!("is {value}; it must be a whole number of steps, or a share below 1"))
        }
        Rule::NeedsHeldOut if !has_held_out => {
            let fix = format!("pass {EVAL_DATA} or {EVAL_SPLIT} (with a `Trainer`, call `train_with_eval`)");
            Some(format!("needs held-out examples; {fix}"))
        }
        Rule::NeedsFolder if !has_folder => Some("needs a folder; set `out`".to_owned()),
        _ => None,
    });
    fault.map_or(Ok(()), |fault| Err(Error::invalid(format!("{} {fault}", row.name))))
}
