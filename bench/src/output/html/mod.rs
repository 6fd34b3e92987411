//! Self-contained HTML pages.

/// The content security policy: a page may use only what it contains.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'";

/// Makes text safe between tags and in a quoted attribute.
pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for letter in text.chars() {
        match letter {
            '<' | '>' | '&' | '"' | '\'' => escaped += &format!("&#{};", u32::from(letter)),
            _ => escaped.push(letter),
        }
    }
    escaped
}

/// A list of labels and values, both of which are text.
pub fn facts(class: &str, facts: &[(&str, String)]) -> String {
    let items = facts.iter().map(|(label, value)| {
        format!(
            "<div><dt>{}</dt><dd>{}</dd></div>\n",
            escape(label),
            escape(value)
        )
    });
    format!("<dl class=\"{class}\">\n{}</dl>", String::from_iter(items))
}

/// A whole page. `title` is text, `style` adds to `frame.css`, and `body` is HTML.
pub fn document(title: &str, style: &str, body: &str) -> String {
    let (title, frame) = (escape(title), include_str!("frame.css"));
    format!(
        r#"<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
{frame}{style}</style>
</head>
<body>
{body}
</body>
</html>
"#
    )
}
