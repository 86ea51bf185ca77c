"""The soak's agents: one for each dialect, and one behind a gateway that hangs."""

from pullcord import Agent, Model, tool
from pullcord.tools import shell
from tests.soak.effects import awaits, blocks
from tests.soak.plans import DIALECTS, SHORT_S

WINDOW_TOKENS = 3000
GRACE_S = 0.2


def make_agents(urls, folder):
    def model(provider, name="scripted", **settings):
        sizes = {"context_window": WINDOW_TOKENS, "max_output_tokens": 500}
        url = urls[provider]
        return Model(f"{provider}:{name}", base_url=url, api_key="soak", **sizes, **settings)

    tools = [
        tool(awaits, grace=GRACE_S),
        tool(awaits, name="gated", approval=True),
        tool(blocks, name="interruptible", grace=GRACE_S),
        tool(blocks, name="finishing", stop="finish", grace=GRACE_S, slots=2),
        tool(blocks, name="killable", stop="kill", grace=GRACE_S, slots=3),
        tool(blocks, name="hurried", timeout=SHORT_S, grace=GRACE_S),
        shell(folder, approval=False, background=True, grace=GRACE_S),
    ]
    helper = None
    for provider in DIALECTS[:3]:
        helper = Agent(model(provider), name="helper", tools=[*tools, *filter(None, [helper])])
    limits = dict.fromkeys(["first_token_timeout", "idle_timeout", "unary_timeout"], SHORT_S)
    models = {provider: model(provider) for provider in DIALECTS}
    models["gateway"] = model(
        "compatible", "gateway", retries=2, fallbacks=[model("anthropic")], **limits
    )
    return {name: Agent(each, name=name, tools=[*tools, helper]) for name, each in models.items()}
