//! Mistakes in a job of steps are found before it runs.
