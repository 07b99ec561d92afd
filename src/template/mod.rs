//! Templates and rules, in minijinja. Row text is only ever a value in them, never their source.

mod document;
mod fields;
mod filters;

use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock};

use minijinja::machinery::{Instruction, get_compiled_template};
use minijinja::{Environment, ErrorKind, Expression, UndefinedBehavior, Value};
use serde::Deserialize;

pub(crate) use document::Document;
pub(crate) use fields::{Field, Fields, Variables};
pub(crate) use filters::e164;

static ENVIRONMENT: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    // Debug errors would quote the row.
    environment.set_debug(false);
    let syntax = minijinja::syntax::SyntaxConfig::builder().keep_trailing_newline(true).build();
    environment.set_syntax(syntax.expect("the default delimiters"));
    filters::add_to(&mut environment);
    // A NULL column must not reach a customer as the word "none".
    environment.set_formatter(|out, state, value| match value.is_none() {
        true => Ok(()),
        false => minijinja::escape_formatter(out, state, value),
    });
    environment
});

fn describe(error: &minijinja::Error) -> String {
    match error.detail() {
        Some(detail) => format!("{}: {detail}", error.kind()),
        None => error.kind().to_string(),
    }
}

fn instructions<'a>(template: &'a minijinja::Template<'a, 'a>) -> impl Iterator<Item = &'a Instruction<'a>> {
    (0..).map_while(|place| get_compiled_template(template).instructions.get(place))
}

/// minijinja's own list misses what is sliced, as in `msg[:80]`.
fn variables_of(template: &minijinja::Template<'_, '_>) -> BTreeSet<String> {
    let (mut names, mut locals) = (BTreeSet::from_iter(template.undeclared_variables(false)), vec!["loop"]);
    for instruction in instructions(template) {
        match instruction {
            Instruction::StoreLocal(name) => locals.push(name),
            Instruction::Lookup(name) if !locals.contains(name) => _ = names.insert((*name).to_owned()),
            _ => {}
        }
    }
    names.retain(|name| ENVIRONMENT.globals().all(|(global, _)| global != name));
    names
}

/// minijinja looks filters up only when it runs them, so a misspelt one would reject every row.
fn refuse_unknown_calls(template: &minijinja::Template<'_, '_>) -> Result<(), String> {
    let mut state = ENVIRONMENT.empty_state();
    for instruction in instructions(template) {
        let (name, failure) = match instruction {
            Instruction::ApplyFilter(name, ..) => (name, state.apply_filter(name, &[]).err()),
            Instruction::PerformTest(name, ..) => (name, state.perform_test(name, &[]).err()),
            Instruction::CallMethod(name, _) if !["cycle", "changed"].contains(name) => {
                return Err(format!("not valid: there are no methods such as `.{name}()`. Use a filter"));
            }
            _ => continue,
        };
        if failure
            .is_some_and(|error| matches!(error.kind(), ErrorKind::UnknownFilter | ErrorKind::UnknownTest))
        {
            return Err(format!("not valid: minijinja has no filter or test `{name}`. Check its spelling"));
        }
    }
    Ok(())
}

/// Text with `{{ … }}` in it.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Template {
    source: String,
    form: Form,
    variables: BTreeSet<String>,
}

#[derive(Debug, Clone)]
enum Form {
    Constant,
    /// Just `{{ name }}`, by far the most common, which needs no interpreter.
    Variable(String),
    General(Arc<Environment<'static>>),
}

impl TryFrom<String> for Template {
    type Error = String;

    fn try_from(source: String) -> Result<Self, String> {
        if !["{{", "{%"].iter().any(|opening| source.contains(opening)) {
            return Ok(Self { source, form: Form::Constant, variables: BTreeSet::new() });
        }
        let mut environment = ENVIRONMENT.clone();
        let invalid = |error| format!("not a valid template: {}", describe(&error));
        environment.add_template_owned("", source.clone()).map_err(invalid)?;
        let compiled = environment.get_template("").map_err(invalid)?;
        refuse_unknown_calls(&compiled)?;
        let variables = variables_of(&compiled);
        let inside = source.strip_prefix("{{").and_then(|rest| rest.strip_suffix("}}"));
        let form = match inside.map(str::trim).filter(|name| variables.contains(*name)) {
            Some(name) => Form::Variable(name.to_owned()),
            None => Form::General(Arc::new(environment)),
        };
        Ok(Self { source, form, variables })
    }
}

impl Template {
    /// The text, if it is the same for every row.
    pub fn constant(&self) -> Option<&str> {
        matches!(self.form, Form::Constant).then_some(&self.source)
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    pub fn variables(&self) -> &BTreeSet<String> {
        &self.variables
    }

    /// Whether it sees nothing but these paths, such as `result.status`.
    pub fn uses_only(&self, paths: &[&str]) -> bool {
        match &self.form {
            Form::Constant => true,
            Form::Variable(name) => paths.contains(&name.as_str()),
            Form::General(environment) => environment.get_template("").is_ok_and(|template| {
                !instructions(&template).any(|instruction| matches!(instruction, Instruction::Slice))
                    && template.undeclared_variables(true).iter().all(|path| paths.contains(&path.as_str()))
            }),
        }
    }

    pub fn render(&self, fields: &Fields<'_>) -> Result<String, String> {
        match &self.form {
            Form::Constant => Ok(self.source.clone()),
            Form::Variable(name) => fields.text(name),
            Form::General(environment) => environment
                .get_template("")
                .and_then(|template| template.render(fields.context()))
                .map_err(|error| describe(&error)),
        }
    }
}

/// A yes-or-no expression.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Rule {
    expression: Arc<Expression<'static, 'static>>,
    variables: BTreeSet<String>,
}

impl TryFrom<String> for Rule {
    type Error = String;

    fn try_from(source: String) -> Result<Self, String> {
        let invalid = |error| {
            let example = "A rule looks like \"body.code == '0000'\", with no braces";
            format!("not a valid rule: {}. {example}", describe(&error))
        };
        let as_template = format!("{{{{ {source} }}}}");
        let expression = ENVIRONMENT.compile_expression_owned(source).map_err(invalid)?;
        let template = ENVIRONMENT.template_from_str(&as_template).map_err(invalid)?;
        refuse_unknown_calls(&template)?;
        let variables = variables_of(&template);
        Ok(Self { expression: Arc::new(expression), variables })
    }
}

impl Rule {
    pub fn variables(&self) -> &BTreeSet<String> {
        &self.variables
    }

    /// `None` if the rule cannot read `context`.
    pub fn holds(&self, context: &Value) -> Option<bool> {
        let value = self.expression.eval(context).ok()?;
        (!value.is_undefined()).then(|| value.is_true())
    }
}
