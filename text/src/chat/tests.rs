use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fs};

use serde_json::{Value, json};

use super::*;

/// Templates, each with what transformers renders of it, or null if it raises.
fn golden() -> Vec<(String, Option<String>)> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../testdata/golden/templates.json");
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

const QUESTION: Message = Message { role: "user", content: " Who's <there>?\n\"é\" 😀 " };

fn usual_variables() -> Vec<(&'static str, Input<'static>)> {
    variables(&[QUESTION], [("eos_token", "</s>")])
}

#[test]
fn small_templates_render_as_in_transformers() {
    let mut wrong = Vec::new();
    for (template, expected) in golden() {
        let found = jinja::render(&template, &usual_variables());
        if found.as_ref().ok() != expected.as_ref() {
            wrong.push(format!("{template:?} gives {found:?}, not {expected:?}"));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn a_long_conversation_is_within_the_limits() {
    let content = "word ".repeat(200);
    let turns = ["user", "assistant"].map(|role| Message { role, content: &content });
    let messages = turns.repeat(2000);
    let template = "{% for m in messages %}{{ '<' + m.role + '>' + m.content | trim + '\n' }}\
                    {% if loop.index0 == messages | length - 1 %}!{% endif %}{% endfor %}";
    let text = jinja::render(template, &variables(&messages, [])).unwrap();
    assert_eq!(text.lines().count(), 4001);
}

#[test]
fn chains_of_any_length_render() {
    for (start, link, end, expected) in [
        ("{% if false %}", "{% elif false %}", "{% endif %}a", "a"),
        ("{{ 0", " + 1", " }}", "50000"),
        ("{{ 'a'", " ~ ''", " }}", "a"),
        ("{{ 'a'", " | trim", " }}", "a"),
        ("{{ 'a'", "[0].lower()", " }}", "a"),
        ("{{ 1", " <= 1", " }}", "True"),
        ("{{ 0", " or 0", " }}", "0"),
    ] {
        let template = [start, &link.repeat(50_000), end].concat();
        assert_eq!(jinja::render(&template, &[]).unwrap(), expected, "{link}");
    }
}

#[track_caller]
fn assert_past_a_limit(template: &str) {
    let outcome = jinja::render(template, &[]).map(|text| text.len());
    assert_eq!(outcome.map_err(|error| error.code()), Err("limit_exceeded"), "{template:.200}");
}

#[test]
fn nesting_without_end_is_refused() {
    for (start, opening, closing, end) in [
        ("{{ ", "(", ")", " }}"),
        ("{{ ", "[", "]", " }}"),
        ("{{ ", "{1: ", "}", " }}"),
        ("{{ ", "f(", ")", " }}"),
        ("{{ ", "a | f(b=", ")", " }}"),
        ("{{ ", "a is f [", "]", " }}"),
        ("{{ ", "a[1:", "]", " }}"),
        ("{{ ", "not ", "", " }}"),
        ("{{ ", "-", "", " }}"),
        ("{{ ", "", " if 1", " }}"),
        ("{{ ", "1 if 1 else ", "", " }}"),
        ("{% set ", "(", ")", " = 1 %}"),
        ("", "{% if 1 %}", "{% endif %}", ""),
        ("", "{% for a in b %}", "{% endfor %}", ""),
        ("", "{% set a %}", "{% endset %}", ""),
        ("", "{% macro f() %}", "{% endmacro %}", ""),
        ("", "{% call f() %}", "{% endcall %}", ""),
    ] {
        assert_past_a_limit(
            &[start, &opening.repeat(5000), "a", &closing.repeat(5000), end].concat(),
        );
    }
    // Each level of brackets holds a chain of conditions that is just within the limit.
    let conditions = format!("{})", " if 1".repeat(450));
    assert_past_a_limit(&["{{ ", &"(".repeat(450), "1", &conditions.repeat(450), " }}"].concat());
    assert_past_a_limit("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}");
    assert_past_a_limit("{% for a in [1] recursive %}{{ loop([1]) }}{% endfor %}");
    assert_past_a_limit(&format!("{{{{ 'a' | map({}'trim') }}}}", "'map', ".repeat(5000)));
}

#[test]
fn values_that_grow_without_end_are_refused() {
    for (start, next) in [
        ("'x'", "n.v ~ n.v"),
        ("'x'", "n.v + n.v"),
        ("'x'", "n.v * 99999"),
        ("'x'", "[n.v, n.v] | join"),
        ("'xx'", "n.v.join(n.v)"),
        ("'xx'", "n.v | replace('x', n.v)"),
        ("'x'", "'%s%s' % (n.v, n.v)"),
        ("'x'", "'{0}{0}'.format(n.v)"),
        ("'x'", "'%999999999999s' | format(n.v)"),
        ("'x'", "'{:999999999999}'.format(n.v)"),
        ("'x\\nx'", "n.v | indent(n.v)"),
        ("'x'", "n.v | indent(10 ** 12)"),
        ("'x'", "n.v | center(10 ** 12)"),
        ("'x'", "n.v | tojson"),
        ("'x'", "[n.v] | tojson(indent=10 ** 12)"),
        ("'x'", "n.v | list | string"),
        ("'%c'", "strftime_now(n.v) ~ n.v ~ n.v"),
        ("[1]", "n.v + n.v"),
        ("[1]", "n.v * 10 ** 12"),
        ("[1]", "n.v | batch(10 ** 12, 0)"),
        ("[1]", "[n.v]"),
        ("{}", "{1: n.v}"),
        ("{}", "{1: n.v.get}"),
        ("[]", "[n.v, n.v] if [n.v] == [n.v] else 0"),
        ("[]", "range(99999) | unique"),
        ("[]", "range(99999) | sort"),
    ] {
        assert_past_a_limit(&format!(
            "{{% set n = namespace(v={start}) %}}\
             {{% for i in range(5000) %}}{{% set n.v = {next} %}}{{% endfor %}}"
        ));
    }
    assert_past_a_limit(
        "{% set n = namespace(v='x') %}\
         {% for i in range(99) %}{% set n.v %}{{ n.v }}{{ n.v }}{% endset %}{% endfor %}",
    );
    assert_past_a_limit(
        "{% set n = namespace(v=[]) %}\
         {% for i in range(99) %}{% set n.v = [n.v, n.v] %}{% endfor %}{{ n.v }}",
    );
}

fn input(value: &Value) -> Input<'_> {
    match value {
        Value::Null => Input::None,
        Value::Bool(flag) => Input::Bool(*flag),
        Value::String(text) => Input::Text(text),
        Value::Array(items) => Input::List(items.iter().map(input).collect()),
        Value::Object(members) => {
            Input::Dict(members.iter().map(|(key, value)| (key.as_str(), input(value))).collect())
        }
        Value::Number(_) => unreachable!("no test passes a number"),
    }
}

/// What transformers renders for each template with its variables, which are JSON text.
fn transformers(jobs: &[(&str, String)]) -> Vec<Option<String>> {
    let python = env::var_os("TRITPACK_PYTHON").expect("TRITPACK_PYTHON names a Python");
    let mut command = Command::new(python);
    command.args(["-c", include_str!("oracle.py")]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let jobs: Vec<String> = jobs
        .iter()
        .map(|(template, variables)| format!("[{},{variables}]", json!(template)))
        .collect();
    write!(child.stdin.take().unwrap(), "[{}]", jobs.join(",")).unwrap();
    serde_json::from_slice(&child.wait_with_output().unwrap().stdout).unwrap()
}

#[test]
#[ignore = "needs TRITPACK_PYTHON, a Python with transformers"]
fn the_golden_renderings_are_those_of_transformers() {
    let message = format!(r#"{{"role": "user", "content": {}}}"#, json!(QUESTION.content));
    let variables = format!(
        r#"{{"messages": [{message}], "add_generation_prompt": true, "eos_token": "</s>"}}"#
    );
    let (templates, expected): (Vec<_>, Vec<_>) = golden().into_iter().unzip();
    let jobs: Vec<_> = templates.iter().map(|text| (text.as_str(), variables.clone())).collect();
    assert_eq!(transformers(&jobs), expected);
}

/// Conversations with and without a system message, special tokens and tools.
fn conversations() -> Vec<Value> {
    let turn = |role: &str, content: &str| json!({ "role": role, "content": content });
    let user = turn("user", QUESTION.content);
    let system = turn("system", "Be brief.\n");
    let answer = turn("assistant", "<think>\nHm.\n</think>\n\nIt's me.");
    let function =
        json!({ "name": "f", "arguments": { "city": "Köln", "days": ["a", true, null] } });
    let call = json!({ "id": "call12345", "type": "function", "function": function });
    let calling = json!({ "role": "assistant", "content": "", "tool_calls": [call] });
    let result =
        json!({ "role": "tool", "name": "f", "tool_call_id": "call12345", "content": "9" });
    let city = json!({ "type": "string", "description": "A <city>", "enum": ["a", "b"] });
    let days = json!({ "type": "array", "description": "When", "items": { "type": "string" } });
    let parameters = json!({ "type": "object", "properties": { "city": city, "days": days }, "required": ["city"] });
    let tool = json!({ "name": "f", "description": "It's f", "parameters": parameters });
    let tools = json!([{ "type": "function", "function": tool }]);
    let mut conversations = Vec::new();
    for (messages, tools) in [
        (json!([user]), Value::Null),
        (json!([turn("user", "")]), Value::Null),
        (json!([system, user]), Value::Null),
        (json!([system, user, answer, user]), Value::Null),
        (json!([user, answer, user, answer]), Value::Null),
        (json!([user]), tools.clone()),
        (json!([system, user, calling, result]), tools),
    ] {
        let mut variables = json!({
            "messages": messages, "tools": tools, "documents": null, "add_generation_prompt": true,
        });
        conversations.push(variables.clone());
        variables["bos_token"] = json!("<s>");
        variables["eos_token"] = json!("</s>");
        conversations.push(variables);
    }
    conversations
}

#[test]
#[ignore = "needs TRITPACK_PYTHON, a Python with transformers, and TRITPACK_TEMPLATES, a folder \
            of templates such as llama.cpp's models/templates"]
fn published_templates_render_as_in_transformers() {
    let folder = env::var_os("TRITPACK_TEMPLATES").expect("TRITPACK_TEMPLATES names a folder");
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let paths = paths.filter(|path| path.extension().is_some_and(|end| end == "jinja"));
    let templates: Vec<_> = paths.map(|path| (fs::read_to_string(&path).unwrap(), path)).collect();
    let conversations = conversations();
    let pairs = || templates.iter().flat_map(|t| conversations.iter().map(move |c| (t, c)));
    let jobs: Vec<_> = pairs().map(|((text, _), c)| (text.as_str(), c.to_string())).collect();
    let renderings = transformers(&jobs);
    let rendered = renderings.iter().flatten().count();
    println!("{} templates: {rendered} of {} conversations render", templates.len(), jobs.len());
    assert!(rendered > 0);

    let mut wrong = Vec::new();
    for (((template, path), conversation), expected) in pairs().zip(renderings) {
        let Input::Dict(variables) = input(conversation) else { unreachable!("it is an object") };
        let found = jinja::render(template, &variables);
        if found.as_ref().ok() != expected.as_ref() {
            wrong.push(format!("{} gives\n{found:?}, not\n{expected:?}", path.display()));
        }
    }
    assert!(wrong.is_empty(), "{} differ:\n{}", wrong.len(), wrong.join("\n"));
}
