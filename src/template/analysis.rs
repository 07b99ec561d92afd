//! Which names a template takes as true or false by themselves, as in `{% if flag %}`.

use minijinja::machinery::Instruction;

use super::{ENVIRONMENT, Template, instructions};

impl Template {
    pub fn names_tested_for_truth(&self) -> Vec<String> {
        let Ok(template) = ENVIRONMENT.template_from_str(self.source()) else {
            return Vec::new();
        };
        let all: Vec<_> = instructions(&template).collect();
        let tested = |place: usize| match all[place..] {
            [Instruction::Lookup("row"), Instruction::GetAttr(name), ..]
                if tests_truth(&all, place + 2) =>
            {
                Some(name)
            }
            [Instruction::Lookup(name), ..] if tests_truth(&all, place + 1) => Some(name),
            _ => None,
        };
        (0..all.len())
            .filter_map(tested)
            .map(|name| (*name).to_owned())
            .collect()
    }
}

/// Whether the instruction at `place` asks only whether the value before it is true.
fn tests_truth(all: &[&Instruction<'_>], place: usize) -> bool {
    match all.get(place) {
        Some(Instruction::JumpIfFalse(_) | Instruction::JumpIfFalseOrPop(_) | Instruction::Not) => {
            true
        }
        // `flag or 'N'` gives a default, unless its result is tested in turn.
        Some(Instruction::JumpIfTrueOrPop(target)) => tests_truth(all, *target as usize),
        _ => false,
    }
}
