"""The floor: the same tool loop on aiohttp alone, storing nothing and checking nothing."""

import json

PARAMETERS = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "quick", "description": "Return at once.", "parameters": PARAMETERS},
    }
]


async def quick(n: int) -> str:
    """Return at once."""
    return "QUICK_RESULT"


async def bare_turn(http, base_url, prompt, on_text=lambda text: None, tool=quick):
    """Returns how many calls it made."""
    messages, made = [{"role": "user", "content": prompt}], 0
    while True:
        calls = {}
        body = {"model": "scripted", "messages": messages, "tools": TOOLS, "stream": True}
        async with http.post(f"{base_url}/chat/completions", json=body) as response:
            assert response.ok, await response.text()
            async for line in response.content:
                if line.startswith(b"data: {"):
                    for choice in json.loads(line[6:])["choices"]:
                        _take(choice["delta"], calls, on_text)
        if not calls:
            return made
        messages.append({"role": "assistant", "tool_calls": list(calls.values())})
        for call in calls.values():
            result = await tool(**json.loads(call["function"]["arguments"]))
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
            made += 1


def _take(delta, calls, on_text):
    if text := delta.get("content"):
        on_text(text)
    for piece in delta.get("tool_calls", ()):
        if piece["index"] in calls:
            calls[piece["index"]]["function"]["arguments"] += piece["function"]["arguments"]
        else:
            calls[piece.pop("index")] = piece
