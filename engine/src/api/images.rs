//! Reads a conversation's images. A user cannot edit the history, so a bad image there becomes a note; a new one is refused.

use std::sync::Arc;

use anyhow::anyhow;

use super::rejection::Rejection;
use crate::chat::{ImagePart, Message, Role};
use crate::images::{Image, Reader};

/// In one prompt.
pub const MOST_IMAGES: usize = 64;
/// Beyond that, the oldest become notes so many at a time, so that most turns still find their start in the cache.
const DROPPED_TOGETHER: usize = 16;

const UNREADABLE: &str = "[An image was here, which could not be read.]";
const DROPPED: &str = "[An image was here, which is too old to be shown.]";

fn refusal(part: &ImagePart, cause: anyhow::Error) -> Rejection {
    Rejection::BadImage { field: part.field.clone(), cause }
}

fn file_of(part: &ImagePart) -> anyhow::Result<&Arc<[u8]>> {
    part.file.as_ref().map_err(|cause| anyhow!(*cause))
}

/// The images that stay in `messages`, in order. None is decoded unless all new ones have sound headers, and all together
/// take at most `most_tokens`.
pub fn read(messages: &mut [Message], reader: &Arc<Reader>, most_tokens: usize) -> Result<Vec<Image>, Rejection> {
    // Whatever a user has spoken after is history too, or one refused result would end an agent's session for good.
    let first_new = messages.iter().rposition(|message| message.role != Role::Tool && message.role != Role::System);
    let first_new = first_new.map_or(0, |last| last + usize::from(messages[last].role == Role::Assistant));
    let count = |messages: &[Message]| messages.iter().map(|message| message.images.len()).sum::<usize>();
    let (old, all) = (count(&messages[..first_new]), count(messages));
    let dropped = all.saturating_sub(MOST_IMAGES).next_multiple_of(DROPPED_TOGETHER).min(old);

    let parts = || messages.iter().flat_map(|message| &message.images).enumerate().skip(dropped);
    if let Some((_, part)) = parts().nth(MOST_IMAGES) {
        return Err(refusal(part, anyhow!("a prompt may have {MOST_IMAGES} images, and this turn has {}", all - old)));
    }
    let mut tokens = 0;
    for (index, part) in parts() {
        match file_of(part).and_then(|file| reader.grid(file)) {
            Ok(grid) => tokens += grid.tokens(),
            Err(cause) if index >= old => return Err(refusal(part, cause)),
            Err(_) => {}
        }
    }
    if tokens > most_tokens {
        return Err(Rejection::TooLong(Some(tokens)));
    }
    let (mut images, mut notes) = (Vec::new(), vec![Some(DROPPED); dropped]);
    for (index, part) in parts() {
        let image = file_of(part).and_then(|file| reader.read(file.clone()));
        notes.push(image.is_err().then_some(UNREADABLE));
        match image {
            Ok(image) => images.push(image),
            Err(cause) if index >= old => return Err(refusal(part, cause)),
            Err(_) => {}
        }
    }
    let mut notes = notes.into_iter();
    messages.iter_mut().for_each(|message| message.replace_images(|| notes.next().flatten()));
    Ok(images)
}
