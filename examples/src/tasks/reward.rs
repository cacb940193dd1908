//! A reward model: one number for a prompt with its answer, learnt from pairs by the Bradley-Terry loss.

use candle_core::{DType, Tensor};
use lora_core::Result;
use lora_core::declare::*;

#[derive(Debug)]
struct RewardModel;

#[task(id = "reward")]
impl TrainingTask for RewardModel {
    /// By how much the chosen answer is to win.
    type Target = f32;

    const HEAD: Head = Head::NUMBER;
    const UNIT: &str = "pair";
    const METRICS: &[Metric] = Metric::OF_PAIRS;

    fn read(source: &mut Source<'_>) -> Result<(Self, Vec<Example<f32>>)> {
        source.decide_format()?;
        Ok((Self, source.examples(&Pairs(Transcripts::new(source.encoder().options())))?))
    }

    fn loss(&self, batch: &Batch<'_, f32>) -> Result<Loss> {
        let (chosen, rejected) = chosen_and_rejected(&batch.outputs()?.to_dtype(DType::F32)?)?;
        let wanted = Tensor::from_iter(batch.examples().map(|example| example.target), chosen.device())?;
        let margins = (chosen - rejected)?;
        Ok(Loss::of_pairs(&log_sigmoid(&(&margins - wanted)?)?.neg()?, &margins)?)
    }

    fn preview(&self, example: &Example<f32>, decode: Decode<'_>) -> Result<Preview> {
        let [chosen, rejected] = [0, 1].map(|which| decode(example.sequences()[which].ids()));
        Ok(format!("{} ⟦higher⟧\n{} ⟦lower⟧", chosen?, rejected?).into())
    }

    fn describe(&self, _: &[&Example<f32>], stats: &Stats) -> String {
        stats.with_details(" of two answers", "")
    }

    fn inputs(files: &DataFiles, options: &DataOptions) -> Result<Inputs<Input>> {
        // The two texts of a pair are a prompt and its answer.
        let as_answer = |answer: &str| {
            DataOptions::default().prompt_field(options.field(TEXT_FIELD).unwrap_or("prompt")).completion_field(answer)
        };
        let renamed = options.field(PAIR_FIELD).map(as_answer);
        let schema = Transcripts::new(renamed.as_ref().unwrap_or(options));
        Inputs::read(files, options, &schema, "text", |record| match schema.is_preference(record) {
            true => Err(format!("has two answers; name the one to score, as in {PAIR_FIELD} chosen")),
            false => schema.transcript(record).map(Input::from),
        })
    }

    fn predict(batches: &[&[Input]], encoder: &Encoder<'_>) -> Result<Vec<Prediction>> {
        let mut predictions = Vec::new();
        for batch in batches {
            let sequences = batch.iter().map(|input| tokens(input, encoder, || encoder.whole_as_trained(input)));
            let sequences = sequences.collect::<Result<Vec<_>>>()?;
            let values = encoder.outputs(&Vec::from_iter(&sequences))?.to_dtype(DType::F32)?.flatten_all()?;
            let scored = values.to_vec1()?.into_iter().zip(&sequences);
            predictions.extend(scored.map(|(value, own)| Prediction::of_value(value).having_lost(own.lost_tokens())));
        }
        Ok(predictions)
    }
}

fn tokens(input: &Input, encoder: &Encoder<'_>, whole: impl Fn() -> Result<Sequence>) -> Result<Sequence> {
    let tokenizer = encoder.tokenizer()?;
    // An encoder reads the prompt and the answer as a pair, and gives its number at their first token.
    if tokenizer.special_id("cls_token").is_some() {
        return encoder.texts(input.text(), input.pair());
    }
    // TRL takes a decoder's number at the last token that is not its padding, and pads with the end token if need be.
    let (whole, padding) = (whole()?, tokenizer.special_id("pad_token").or(tokenizer.special_id("eos_token")));
    let last = whole.ids().iter().rposition(|&id| Some(id) != padding).unwrap_or(0);
    Ok(Sequence::new(whole.ids().iter().copied().take(last + 1).collect(), whole.lost_tokens()))
}

struct Pairs<'a>(Transcripts<'a>);

impl Reader for Pairs<'_> {
    type Typed = ([Transcript; 2], f32);
    type Target = f32;

    fn columns(&self) -> &dyn Columns {
        self
    }

    fn parse(&self, record: &Record<'_>) -> Result<Self::Typed, Refusal> {
        let number = |value: &serde_json::Value| value.as_f64().or_else(|| value.as_str()?.trim().parse().ok());
        let margin = record.take("margin").map_or(Some(0.0), number).map(|it| it as f32).filter(|it| it.is_finite());
        Ok((self.0.preference(record)?, margin.ok_or("\"margin\" must be a number, such as 0.5")?))
    }

    fn encode(
        &self,
        (pair, margin): &Self::Typed,
        encoder: &Encoder<'_>,
        warnings: &mut Vec<String>,
    ) -> Result<Vec<Example<f32>>> {
        let [chosen, rejected] = pair.each_ref().map(|own| tokens(&own.clone().into(), encoder, || encoder.whole(own)));
        let (chosen, rejected) = (chosen?, rejected?);
        if chosen.ids() == rejected.ids() {
            warnings.push("the chosen and the rejected answer have the same tokens, so they teach nothing".to_owned());
        }
        let input = Input::from(pair[0].clone());
        Ok(vec![Example::new([chosen, rejected], *margin).about([input.text()])])
    }

    fn objection(&self, _: &Self::Typed, meaning: Meaning, _: &str) -> Option<String> {
        // Such a field often says which of the two answers won.
        let why = "labels this pair, but \"chosen\" is always taken for the better answer; put the better one there";
        (meaning == Meaning::Label).then(|| why.to_owned())
    }
}

impl Columns for Pairs<'_> {
    fn is_wanted(&self, name: &str) -> bool {
        self.0.is_wanted(name) || name.eq_ignore_ascii_case("margin")
    }

    fn make_a_record(&self, names: &[String]) -> bool {
        self.0.make_a_record(names)
    }
}
