//! Confines each command that an AI agent runs.
