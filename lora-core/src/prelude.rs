//! What a program that annotates and trains a model needs.
