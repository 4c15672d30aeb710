"""Small images, and a way for the stand-in to say which ones it was sent."""

import base64
import io

from PIL import Image, ImageColor

_NAMES = {ImageColor.getrgb(name): name for name in ("red", "blue", "green", "yellow", "black")}


def square(colour, size=8, kind="PNG"):
    Image.new("RGB", (size, size), colour).save(file := io.BytesIO(), kind)
    return file.getvalue()


def describe(body):
    """The parts of a request's last message, with each image as its colour."""
    content = body["messages"][-1]["content"]
    if isinstance(content, str):
        return content
    return " ".join(part.get("text") or _colour(part["image_url"]["url"]) for part in content)


def answer_with_colours(body, request):
    """For `StandIn.intercept`."""
    return {"content": describe(body)}


def described(server):
    """What the server was asked, without the trial image."""
    return [text for text in map(describe, server.requests) if not text.startswith("black")]


def _colour(url):
    if not url.startswith("data:"):
        return url
    start, _, data = url.partition(",")
    image = Image.open(io.BytesIO(base64.b64decode(data, validate=True)))
    assert start == f"data:{image.get_format_mimetype()};base64"
    return _NAMES[image.convert("RGB").getpixel((0, 0))]
