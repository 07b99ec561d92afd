//! What the released version stored opens whole.
