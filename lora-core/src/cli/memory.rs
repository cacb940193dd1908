//! Says how much memory a job will take, and which flags would make it fit at the cost of another result.

use super::output::Output;
use crate::checkpoint::LoadOptions;
use crate::ops::Quantization;
use crate::terminal::size;
use crate::train::memory::{self, Estimate};

pub(super) fn report(estimate: &Estimate, options: &LoadOptions, batch_size: usize, output: &Output) {
    let [total, weights, activations] = [estimate.total(), estimate.weights, estimate.activations].map(size);
    output.note(
        "Memory",
        match estimate.is_convolutional {
            true => format!(
                "{total} (weights {weights}) beside the activations of its convolutions, which --checkpointing lowers"
            ),
            false => format!("about {total} at the peak (weights {weights}, activations {activations})"),
        },
    );
    let available = memory::available().filter(|_| options.device.is_cpu());
    if let Some(advice) = available.and_then(|available| advice(estimate, available, options.quantization, batch_size))
    {
        output.warning(advice);
    }
}

fn advice(
    estimate: &Estimate,
    available: f64,
    quantization: Option<Quantization>,
    batch_size: usize,
) -> Option<String> {
    if estimate.total() <= available {
        return None;
    }
    let mut savings = [
        ("half the --batch-size", if batch_size > 1 { estimate.activations / 2.0 } else { 0.0 }),
        ("half the --max-len", estimate.activations / 2.0),
        ("half the --rank", estimate.adapter / 2.0),
        (
            "--quantize q4_0",
            estimate.weights * quantization.map_or(0.6, |it| if it == Quantization::Q4_0 { 0.0 } else { 0.4 }),
        ),
    ];
    savings.sort_by(|left, right| right.1.total_cmp(&left.1));
    let worthwhile = savings.iter().filter(|(_, saved)| *saved > 0.02 * estimate.total());
    let lines: String =
        worthwhile.map(|(flag, saved)| format!("\n  {flag} would save about {}", size(*saved))).collect();
    Some(format!("only {} is available, so this run may be killed{lines}", size(available)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn advice_names_the_flags_that_help_most_first() {
        let estimate = Estimate {
            weights: 1e9,
            adapter: 1e7,
            data: 0.0,
            activations: 4e9,
            is_convolutional: false,
            peak_so_far: 0.0,
        };
        assert_eq!(advice(&estimate, 8e9, None, 4), None);
        let expected = "only 2.0 GB is available, so this run may be killed
  half the --batch-size would save about 2.0 GB
  half the --max-len would save about 2.0 GB
  --quantize q4_0 would save about 600 MB";
        assert_eq!(advice(&estimate, 2e9, None, 4).unwrap(), expected);

        let lean = Estimate { activations: 4e8, ..estimate };
        let expected =
            "only 1.0 GB is available, so this run may be killed\n  half the --max-len would save about 200 MB";
        assert_eq!(advice(&lean, 1e9, Some(Quantization::Q4_0), 1).unwrap(), expected);
    }
}
