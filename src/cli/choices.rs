//! The repository's enums as values on the command line.

use clap::ValueEnum;
use clap::builder::PossibleValue;
use strum::{EnumMessage, VariantArray};

use crate::repository::{BatchStatus, Flavour};

impl ValueEnum for BatchStatus {
    fn value_variants<'a>() -> &'a [Self] {
        Self::VARIANTS
    }

    /// The help is the variant's doc comment, without its full stop like the rest of the help.
    fn to_possible_value(&self) -> Option<PossibleValue> {
        let help = self.get_documentation().unwrap_or_default();
        Some(PossibleValue::new(self.name().to_lowercase()).help(help.trim_end_matches('.')))
    }
}

impl ValueEnum for Flavour {
    fn value_variants<'a>() -> &'a [Self] {
        Self::VARIANTS
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(PossibleValue::new(<&str>::from(self)))
    }
}
