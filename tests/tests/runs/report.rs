//! The page that a run leaves.

use serde_json::{Value, json};

use crate::command::Workspace;
use crate::toy::assert_mentions;

const MARKUP: &str = "</td><script>alert(1)</script><img src=//example.invalid/a>";

#[test]
fn it_has_the_scores_and_the_answers_of_the_base_and_the_adapter_as_text() {
    let work = Workspace::new();
    let record = |prompt: &str| json!({"prompt": format!("{prompt}\n"), "completion": "the cat"});
    work.write_records("a<b>.jsonl", ["one", "two", "red"].map(record));
    work.write_records("held.jsonl", [MARKUP, "green"].map(record));
    let job = "train --model @llama --data a<b>.jsonl --eval-data held.jsonl --lr 0.02 --steps 40";
    let run = work.json(&format!("{job} --target all-linear,lm_head --out out"));
    let page = work.text("out/report.html");
    let [before, after] = ["initial_eval_loss", "eval_loss"].map(|key| run[key].as_f64().unwrap());
    let answer = work.json("generate --adapter out --prompt green --max-tokens 32");
    assert_mentions(
        &page,
        &[
            &format!("<td>loss</td><td>{before:.4}</td><td>{after:.4}</td>"),
            "<th>Prompt</th><th>Reference</th><th>The base</th><th>The adapter</th>",
            &format!("<td>{}</td></tr>\n</table>", answer["text"].as_str().unwrap()),
            "&lt;/td&gt;&lt;script&gt;alert(1)",
            "a&lt;b&gt;.jsonl",
            "<td>rank</td><td>16</td>",
            "<td>lr</td><td>0.02</td>",
        ],
    );
    assert!(["<script", "<img", "<link", "<b>", "url("].iter().all(|markup| !page.contains(markup)));
    assert_eq!(work.text("out/.gitignore"), "/report.html\n");
}

#[test]
fn a_classifier_shows_its_predictions_and_a_page_of_the_users_stays() {
    let work = Workspace::new();
    let job = "train --model @bert --data %pairs.jsonl --steps 2";
    work.succeeds(&format!("{job} --out out"));
    let predictions = work.json("predict --adapter out --data %pairs.jsonl");
    let likeliest =
        predictions[0]["probabilities"].as_object().unwrap().values().flat_map(Value::as_f64).fold(0.0, f64::max);
    let cell = format!("<td>{}  {:.1}%</td>", predictions[0]["label"].as_str().unwrap(), 100.0 * likeliest);
    assert_mentions(&work.text("out/report.html"), &["<th>Record</th><th>The adapter</th>", &cell, "were trained on"]);

    std::fs::write(work.path("out/report.html"), "mine").unwrap();
    work.succeeds(&format!("{job} --overwrite --out out"));
    assert_eq!(work.text("out/report.html"), "mine");
}
