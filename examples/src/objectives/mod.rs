//! Further objectives on pairs of a chosen and a rejected answer. Their settings have TRL's names.

mod ipo;
mod orpo;
mod simpo;
