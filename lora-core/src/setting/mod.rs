//! Settings: their names in messages, and the tables that declare them.

mod table;
mod value;

use std::fmt;
use std::sync::OnceLock;

pub(crate) use self::table::{Row, Rule, Table, settings};
pub(crate) use self::value::{Choice, Kind, Value, Word, unescaped};

type Spelling = fn(&str) -> String;

static SPELLING: OnceLock<Spelling> = OnceLock::new();

/// A setting that a message names. It prints as the method that sets it, such as `max_len`, and in the command as its flag.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Setting(&'static str);

impl Setting {
    /// The setting with this key in `run.toml`, such as `max-len`.
    pub const fn new(name: &'static str) -> Self {
        Self(name)
    }

    /// Its key in `run.toml`.
    pub const fn name(self) -> &'static str {
        self.0
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&spelled(self.0))
    }
}

/// The setting with this key, as messages give it.
pub(crate) fn spelled(name: &str) -> String {
    SPELLING.get().map_or_else(|| format!("`{}`", name.replace('-', "_")), |spell| spell(name))
}

/// For a program whose users know the settings by another spelling. It holds for every message of the process.
pub(crate) fn spell_with(spelling: Spelling) {
    SPELLING.get_or_init(|| spelling);
}

macro_rules! named_in_messages {
    ($($constant:ident = $name:literal,)*) => {
        $(
            #[doc = concat!("The setting `", $name, "`.")]
            #[allow(unreachable_pub, reason = "`declare` exports some")]
            pub const $constant: Setting = Setting($name);
        )*

        #[cfg(all(test, feature = "cli"))]
        pub(crate) const NAMED_IN_MESSAGES: &[Setting] = &[$($constant),*];
    };
}

named_in_messages! {
    ADAPTER = "adapter",
    ADAPTER_ONLY = "adapter-only",
    ADD_TOKENS = "add-tokens",
    ALLOW_OVERLAP = "allow-overlap",
    ALPHA = "alpha",
    API_KEY = "api-key",
    BASE_DROPOUT = "base-dropout",
    BATCH_SIZE = "batch-size",
    BETA = "beta",
    CACHE_MB = "cache-mb",
    CHAT_TEMPLATE = "chat-template",
    CHUNK = "chunk",
    CLASS_NAMES = "class-names",
    CLASS_WEIGHTS = "class-weights",
    COMPLETION_FIELD = "completion-field",
    CORPUS = "corpus",
    DATA = "data",
    DENSITY = "density",
    DEVICE = "device",
    DORA = "dora",
    DROPOUT = "dropout",
    DRY_RUN = "dry-run",
    DTYPE = "dtype",
    ENCODING = "encoding",
    EPOCHS = "epochs",
    EVAL_DATA = "eval-data",
    EVAL_SPLIT = "eval-split",
    FORMAT = "format",
    FROM = "from",
    GENERATE = "generate",
    GENERATIONS = "generations",
    HOST = "host",
    IGNORE_FIELD = "ignore-field",
    IMAGE_SIZE = "image-size",
    INSTRUCTION = "instruction",
    KEEP_BEST = "keep-best",
    LABEL_FIELD = "label-field",
    LANGUAGE = "language",
    LR = "lr",
    MATRYOSHKA_DIMS = "matryoshka-dims",
    MAX_LEN = "max-len",
    MAX_TOKENS = "max-tokens",
    MODEL = "model",
    NO_GRADIENT_CHECK = "no-gradient-check",
    OBJECTIVE = "objective",
    OLLAMA = "ollama",
    OUT = "out",
    OVERWRITE = "overwrite",
    PAIR = "pair",
    PAIR_FIELD = "pair-field",
    PORT = "port",
    PRECISION = "precision",
    PROMPT = "prompt",
    PROMPT_FIELD = "prompt-field",
    PROMPT_NAME = "prompt-name",
    PROMPT_TEMPLATE = "prompt-template",
    QUANTIZE = "quantize",
    RANDOM_CROP = "random-crop",
    RANDOM_FLIP = "random-flip",
    RANK = "rank",
    RAW = "raw",
    REPETITION_PENALTY = "repetition-penalty",
    RESUME = "resume",
    REWARD = "reward",
    REWARD_TIMEOUT = "reward-timeout",
    RSLORA = "rslora",
    SAVE_EVAL_SPLIT = "save-eval-split",
    SEPARATOR = "separator",
    STEPS = "steps",
    STOP = "stop",
    SYSTEM = "system",
    TARGET = "target",
    TASK = "task",
    TEACHER = "teacher",
    TEACHER_QUANTIZE = "teacher-quantize",
    TEMPERATURE = "temperature",
    TEXT_FIELD = "text-field",
    THRESHOLD = "threshold",
    TOP_P = "top-p",
    TRUNCATE_DIM = "truncate-dim",
    WARMUP = "warmup",
    WEIGHTS = "weights",
}
