//! Yes-or-no expressions about a gateway's reply.

use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock};

use minijinja::{Environment, Expression, UndefinedBehavior, Value};
use serde::Deserialize;

use super::{ENVIRONMENT, describe, refuse_unknown_calls, variables_of};

/// What a rule makes of a field that the reply lacks.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Missing {
    /// The rule has no answer.
    Unreadable,
    /// The field is false. A rule that compares it, or looks inside it, has no answer.
    False,
    /// The field is false, is equal to nothing, and has no fields of its own.
    Empty,
}

/// In the order of [`Missing`].
static ENVIRONMENTS: LazyLock<[Environment<'static>; 3]> = LazyLock::new(|| {
    [
        UndefinedBehavior::Strict,
        UndefinedBehavior::SemiStrict,
        UndefinedBehavior::Chainable,
    ]
    .map(|behavior| {
        let mut environment = Environment::new();
        environment.set_undefined_behavior(behavior);
        super::filters::add_to(&mut environment);
        environment
    })
});

#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Rule {
    /// One for each of [`ENVIRONMENTS`].
    expressions: Arc<[Expression<'static, 'static>]>,
    variables: BTreeSet<String>,
    reads_json: bool,
}

impl TryFrom<String> for Rule {
    type Error = String;

    fn try_from(source: String) -> Result<Self, String> {
        let invalid = |error| {
            let example = "A rule looks like \"body.code == '0000'\", with no braces";
            format!("not a valid rule: {}. {example}", describe(&error))
        };
        let compile = |environment: &'static Environment<'static>| {
            environment.compile_expression_owned(source.clone())
        };
        let expressions = ENVIRONMENTS
            .iter()
            .map(compile)
            .collect::<Result<_, _>>()
            .map_err(invalid)?;
        let as_template = format!("{{{{ {source} }}}}");
        let template = ENVIRONMENT
            .template_from_str(&as_template)
            .map_err(invalid)?;
        refuse_unknown_calls(&template)?;
        let reads_json = template
            .undeclared_variables(true)
            .iter()
            .any(|path| path.starts_with("body."));
        Ok(Self {
            expressions,
            variables: variables_of(&template),
            reads_json,
        })
    }
}

impl Rule {
    pub fn variables(&self) -> &BTreeSet<String> {
        &self.variables
    }

    /// Whether it names a field of the body, as `body.code` does.
    pub fn reads_json(&self) -> bool {
        self.reads_json
    }

    /// `None` if the rule cannot read `context`.
    pub fn holds(&self, context: &Value, missing: Missing) -> Option<bool> {
        let value = self.expressions[missing as usize].eval(context).ok()?;
        match missing {
            Missing::Unreadable if value.is_undefined() => None,
            _ => Some(value.is_true()),
        }
    }
}
