//! Templates and rules, in minijinja. Row text is only ever a value in them, never their source.

mod comparison;
mod conditions;
mod decimal;
mod document;
mod engine;
mod fields;
mod filters;
mod rule;
mod values;

use std::collections::BTreeSet;
use std::sync::Arc;

pub(crate) use document::Document;
pub(crate) use fields::{Field, Fields, Variables};
use minijinja::machinery::{CompiledTemplate, Instruction, get_compiled_template};
use minijinja::{AutoEscape, ErrorKind, machinery};
pub(crate) use rule::{Missing, Rule};
use serde::Deserialize;

use self::engine::{ENVIRONMENT, compile_template, describe, describe_with_advice};

fn instructions<'a>(
    template: &'a minijinja::Template<'a, 'a>,
) -> impl Iterator<Item = &'a Instruction<'a>> {
    (0..).map_while(|place| get_compiled_template(template).instructions.get(place))
}

/// minijinja's own list misses what is sliced, as in `msg[:80]`.
fn variables_of(template: &minijinja::Template<'_, '_>) -> BTreeSet<String> {
    let (mut names, mut locals) = (
        BTreeSet::from_iter(template.undeclared_variables(false)),
        vec!["loop"],
    );
    for instruction in instructions(template) {
        match instruction {
            Instruction::StoreLocal(name) => locals.push(name),
            Instruction::Lookup(name) if !locals.contains(name) => {
                _ = names.insert((*name).to_owned())
            }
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
                return Err(format!(
                    "not valid: there are no methods such as `.{name}()`. Use a filter"
                ));
            }
            _ => continue,
        };
        if failure.is_some_and(|error| {
            matches!(
                error.kind(),
                ErrorKind::UnknownFilter | ErrorKind::UnknownTest
            )
        }) {
            return Err(format!(
                "not valid: minijinja has no filter or test `{name}`. Check its spelling"
            ));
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
    General(Arc<CompiledTemplate<'static>>),
}

impl TryFrom<String> for Template {
    type Error = String;

    fn try_from(source: String) -> Result<Self, String> {
        if !["{{", "{%"].iter().any(|opening| source.contains(opening)) {
            return Ok(Self {
                source,
                form: Form::Constant,
                variables: BTreeSet::new(),
            });
        }
        let invalid = |error| {
            format!(
                "not a valid template: {}",
                describe_with_advice(&error, &source)
            )
        };
        let compiled = ENVIRONMENT.template_from_str(&source).map_err(invalid)?;
        refuse_unknown_calls(&compiled)?;
        let variables = variables_of(&compiled);
        let inside = source
            .strip_prefix("{{")
            .and_then(|rest| rest.strip_suffix("}}"));
        let form = match inside
            .map(str::trim)
            .filter(|name| variables.contains(*name))
        {
            Some(name) => Form::Variable(name.to_owned()),
            None => Form::General(Arc::new(compile_template(&source).map_err(invalid)?)),
        };
        drop(compiled);
        Ok(Self {
            source,
            form,
            variables,
        })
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
            Form::General(_) => ENVIRONMENT
                .template_from_str(&self.source)
                .is_ok_and(|template| {
                    !instructions(&template)
                        .any(|instruction| matches!(instruction, Instruction::Slice))
                        && template
                            .undeclared_variables(true)
                            .iter()
                            .all(|path| paths.contains(&path.as_str()))
                }),
        }
    }

    pub fn render(&self, fields: &Fields<'_>) -> Result<String, String> {
        match &self.form {
            Form::Constant => Ok(self.source.clone()),
            Form::Variable(name) => fields.text(name),
            Form::General(compiled) => {
                let (mut text, context) = (String::new(), fields.context().clone());
                let out = &mut machinery::make_string_output(&mut text);
                machinery::eval(
                    &ENVIRONMENT,
                    &compiled.instructions,
                    context,
                    &compiled.blocks,
                    out,
                    AutoEscape::None,
                )
                .map_err(|error| describe(&error))?;
                Ok(text)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn null_is_empty_and_a_boolean_is_lower_case_wherever_they_stand() {
        let row = r#"{"name":null,"blank":"","flag":true,"n":7,"vars":{"a":null,"b":[false]}}"#;
        for (source, expected) in [
            (
                "Hi {{ name | trim }}{{ name | upper }}{{ name[:3] }}{{ name | replace('N', 'x') }}",
                "Hi ",
            ),
            (
                "{{ 'Hi ' ~ name }}|{{ name + '!' }}|{{ [name, 'a'] | join('-') }}|{{ name | string }}",
                "Hi |!|-a|",
            ),
            (
                "{{ name | default('you') }} {{ name | trim | d('you') }} [{{ blank | default('you') }}]",
                "you you []",
            ),
            (
                "{{ name is none }} {{ name == none }} {{ name == '' }} {{ blank is none }}",
                "true true true false",
            ),
            (
                "{{ name | length }} {{ name | int }} {{ name > 3 }} {{ n > 3 }} {{ 'x' in name }}",
                "0 0 false true false",
            ),
            (
                "{{ vars.a | trim }}{{ row.name | title }}{{ 'x' ~ ('y' if name) }}",
                "x",
            ),
            (
                "{{ flag }} {{ 'is ' ~ flag }} {{ vars }}",
                r#"true is true {"a":null,"b":[false]}"#,
            ),
            (
                "{{ (name if flag else 1) | tojson }} {{ blank | tojson }} {{ none | tojson }}",
                r#"null "" null"#,
            ),
        ] {
            let template = Template::try_from(source.to_owned()).unwrap();
            let variables: Variables = template.variables().iter().collect();
            assert_eq!(
                template
                    .render(&variables.over(row, uuid::Uuid::nil()))
                    .as_deref(),
                Ok(expected)
            );
        }
    }

    #[test]
    fn every_operator_reads_text_as_a_number_alone_and_in_a_chain() {
        let render = |expression: String| {
            let template = Template::try_from(format!("{{{{ {expression} }}}}!")).unwrap();
            let variables: Variables = template.variables().iter().collect();
            let fields = variables.over(r#"{"n":"5.0"}"#, uuid::Uuid::nil());
            template.render(&fields).unwrap()
        };
        for (operator, answers) in [
            ("==", [false, true, false]),
            ("!=", [true, false, true]),
            ("<", [false, false, true]),
            ("<=", [false, true, true]),
            (">", [true, false, false]),
            (">=", [true, true, false]),
            ("in", [false, true, false]),
            ("not in", [true, false, true]),
        ] {
            for (number, answer) in [4, 5, 10].into_iter().zip(answers) {
                let right = if operator.ends_with("in") {
                    format!("[{number}]")
                } else {
                    number.to_string()
                };
                for expression in [
                    format!("n {operator} {right}"),
                    format!("n {operator} {right} == {right}"),
                    format!("5 == n {operator} {right} == {right}"),
                ] {
                    assert_eq!(render(expression), format!("{answer}!"), "{operator}");
                }
            }
        }
        assert_eq!(render("[n] | select('lt', 10) | join".to_owned()), "5.0!");
    }

    #[test]
    fn a_misspelt_field_is_an_error_and_not_empty() {
        for source in [
            "{{ vars.nmae }}",
            "{{ 'a' ~ vars.nmae }}",
            "{{ vars.nmae > 1 }}",
            "{{ vars.nmae | string }}",
        ] {
            let template = Template::try_from(source.to_owned()).unwrap();
            let variables: Variables = template.variables().iter().collect();
            assert!(
                template
                    .render(&variables.over(r#"{"vars":{}}"#, uuid::Uuid::nil()))
                    .is_err(),
                "{source}"
            );
        }
    }
}
