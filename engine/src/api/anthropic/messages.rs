//! Parses `system` and `messages`, whose content blocks also hold reasoning, calls and results.

use serde_json::Value;

use crate::api::content::{self, kind_of};
use crate::api::fields::{Fields, Result, is_blank};
use crate::chat::{Chat, Message, Role};

/// Claude Code starts its system prompt with such a block. It differs in each request, so it would defeat the cache.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

pub fn read(fields: &mut Fields, chat: &Chat) -> Result<Vec<Message>> {
    let mut messages = Vec::from_iter(system(fields, chat)?);
    let entries = fields.objects("messages")?;
    if entries.is_empty() {
        return Err(fields.invalid("messages", "must be a list of at least one message"));
    }
    for mut entry in entries {
        let mut message = Message::new(content::role(&mut entry)?, "");
        let blocks = content::parts(&mut entry, "content")?;
        entry.finish();
        if message.role == Role::Assistant {
            content::read_assistant(blocks, &mut message, chat)?;
            messages.push(message);
            continue;
        }
        // Results must follow their calls, so any text among them goes after them.
        let (results, others): (Vec<_>, Vec<_>) = blocks.into_iter().partition(|block| kind_of(block) == "tool_result");
        let is_only_results = others.is_empty() && !results.is_empty();
        for block in results {
            messages.push(result(block, chat)?);
        }
        if !is_only_results {
            messages.push(content::join(message.role, others, chat)?);
        }
    }
    Ok(messages)
}

fn system(fields: &mut Fields, chat: &Chat) -> Result<Option<Message>> {
    let is_listed = fields.peek("system").is_some_and(Value::is_array);
    let mut blocks = content::parts(fields, "system")?;
    let first_text = blocks.first().and_then(|block| block.peek("text")?.as_str());
    if is_listed && first_text.is_some_and(|text| text.starts_with(BILLING_HEADER) && !text.trim_end().contains('\n')) {
        blocks.remove(0).pass_over("x-anthropic-billing-header");
    }
    let text = content::join(Role::System, blocks, chat)?.content;
    Ok((!text.is_empty()).then(|| Message::new(Role::System, text)))
}

fn result(mut block: Fields, chat: &Chat) -> Result<Message> {
    let message = content::result(block.label("tool_use_id"), &mut block, "content", chat)?;
    block.skip(if block.peek("is_error").is_some_and(is_blank) { &["type", "is_error"] } else { &["type"] });
    block.finish();
    Ok(message)
}
