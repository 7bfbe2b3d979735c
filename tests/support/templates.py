"""Short chat templates, each strict or forgetful in the ways that a real family's is."""

TURN = "<|start|>{{ m.role }}\n{{ m.content }}<|end|>"
OPEN_REPLY = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"

# Users and assistants only, in turn, and an end of turn that is not the tokenizer's end token.
ALTERNATING = """
{%- for m in messages %}
  {%- if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('take turns') }}{% endif %}
  {{- '<start_of_turn>' + m.role + '\n' + m.content | trim + '<end_of_turn>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>assistant\n' }}{% endif %}"""

# As Mistral's: calls and results take no turn, ids have nine characters, the text beside a call is dropped,
# and so is the system prompt unless a user speaks last.
SHORT_IDS = """
{%- set opening = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}
{%- set ns = namespace(turns=0) %}
{%- if tools %}[TOOLS]{{ tools | tojson }}[/TOOLS]{% endif %}
{%- for m in messages[1 if opening else 0:] %}
  {%- if m.role == 'tool' %}
    {%- if m.tool_call_id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}
    {{- '[RESULT]' + m.tool_call_id + ' ' + m.content + '[/RESULT]' }}
  {%- elif m.tool_calls %}
    {%- for call in m.tool_calls if call.id | length != 9 %}{{ raise_exception('bad id') }}{% endfor %}
    {{- '[TOOL_CALLS]' + m.tool_calls | map(attribute='function') | list | tojson + eos_token }}
  {%- elif m.role != ['user', 'assistant'][ns.turns % 2] or m.role == 'assistant' and not m.content %}
    {{- raise_exception('take turns') }}
  {%- else %}
    {%- set ns.turns = ns.turns + 1 %}
    {%- if m.role == 'user' %}[INST]{{ opening if loop.last }}{{ m.content }}[/INST]
    {%- else %}{{ m.content + eos_token }}{% endif %}
  {%- endif %}
{%- endfor %}"""

# As Llama 3's: one bare call a turn, and with tools the first turn is taken for the user's.
ONE_BARE_CALL = """
{%- for m in messages %}
  {%- set first = tools and loop.index0 == (1 if messages[0].role == 'system' else 0) %}
  {{- '<|start_header_id|>' + ('user' if first else m.role) + '<|end_header_id|>' }}
  {%- if first %}Answer with {"name": name, "parameters": arguments}: {{ tools | tojson }}{{ m.content }}
  {%- elif m.tool_calls %}
    {%- if m.tool_calls | length > 1 %}{{ raise_exception('one call a turn') }}{% endif %}
    {%- set f = m.tool_calls[0].function %}
    {{- {'name': f.name, 'parameters': f.arguments} | tojson }}
  {%- else %}{{ m.content }}{% endif %}
  {{- '<|eot_id|>' }}
{%- endfor %}
{%- if tools and messages | length == 1 and messages[0].role == 'system' %}{{ raise_exception('no user') }}
{%- endif %}
{%- if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>{% endif %}"""

# As Qwen3.8's: XML calls, whose arguments must be an object, three levels of effort, and a reply that
# starts inside its reasoning.
XML_CALLS = """
{%- if reasoning_effort | default('low') not in ('low', 'medium', 'xhigh') %}
  {{- raise_exception('unknown effort') }}
{%- endif %}
{%- if 'user' not in messages | map(attribute='role') %}{{ raise_exception('no user') }}{% endif %}
{{- 'Effort: ' + reasoning_effort | default('low') + '\n' }}
{%- if tools %}Call as <tool_call><function=name><parameter=key>: {{ tools | tojson }}{% endif %}
{%- for m in messages %}
  {%- if m.role == 'system' and not loop.first %}{{ raise_exception('system comes first') }}{% endif %}
  {{- '<|im_start|>' + m.role + '\n' }}
  {%- if m.role == 'assistant' %}{{ '<think>\n' + m.reasoning_content | default('') + '\n</think>\n\n' }}
  {%- endif %}
  {{- m.content | trim }}
  {%- for call in m.tool_calls %}
    {{- '\n<tool_call>\n<function=' + call.function.name + '>\n' }}
    {%- for key, value in call.function.arguments | items %}
      {{- '<parameter=' + key + '>\n' + (value if value is string else value | tojson) + '\n</parameter>\n' }}
    {%- endfor %}
    {{- '</function>\n</tool_call>' }}
  {%- endfor %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n<think>\n' }}{% endif %}"""

# As Qwen3's and Hermes's: cuts old reasoning out of the text, and needs a list of tools with single types.
CUTS_REASONING = """
{%- for tool in tools %}
  {%- for name, field in tool.function.parameters.properties | items if field.type is defined %}
    {{- name + ': ' + field.type + '\n' }}
  {%- endfor %}
  {{- tool | tojson }}
{%- endfor %}
{%- for m in messages %}
  {{- '<|im_start|>' + m.role + '\n' }}
  {{- m.content.split('</think>')[-1].lstrip('\n') if m.role == 'assistant' else m.content }}
  {%- for call in m.tool_calls %}{{ '<tool_call>\n' + call.function | tojson + '\n</tool_call>' }}{% endfor %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}{# <think> #}"""

# As Granite 3's and SmolLM3's: asks for calls, shows none, and prints the tools as Python does.
SHOWS_NO_CALLS = (
    "{% if tools %}Answer with <|tool_call|> and a list: {{ tools | string }}{% endif %}"
    "{% for m in messages %}" + TURN + "{% endfor %}" + OPEN_REPLY
)

# As gpt-oss's: a result must answer a call.
NO_STRAY_RESULTS = (
    "{% for m in messages %}{% if m.role == 'tool' and (loop.first or loop.previtem.role != 'tool' "
    "and not loop.previtem.tool_calls) %}{{ raise_exception('no call') }}{% endif %}"
    + TURN
    + "{% for call in m.tool_calls %}{{ call | tojson }}{% endfor %}{% endfor %}"
    + OPEN_REPLY
)

# As gpt-oss's: one call a turn, the text beside it shown as reasoning, and a default that must be a string.
CHANNELS = """
{{- '<|start|>system<|message|>Reasoning: ' + reasoning_effort | default('medium') }}
{%- for tool in tools or [] %}
  {{- '
' + tool.function | tojson }}
  {%- for field in (tool.function.parameters.properties or {}).values() if field.enum %}
    {{- ' default: ' + field.default | default('') }}
  {%- endfor %}
{%- endfor %}
{{- '<|end|>' }}
{%- set ns = namespace(called=none) %}
{%- for m in messages %}
  {%- if '<|channel|>' in m.content %}{{ raise_exception('tags in a text') }}{% endif %}
  {%- if m.tool_calls %}
    {%- if m.content and m.thinking %}{{ raise_exception('text and reasoning beside a call') }}{% endif %}
    {%- if m.content or m.thinking %}
      {{- '<|start|>assistant<|channel|>analysis<|message|>' + (m.content or m.thinking) + '<|end|>' }}
    {%- endif %}
    {%- set ns.called = 'functions.' + m.tool_calls[0].function.name %}
    {{- '<|start|>assistant to=' + ns.called + '<|channel|>commentary json<|message|>' }}
    {{- m.tool_calls[0].function.arguments | tojson + '<|call|>' }}
  {%- elif m.role == 'tool' %}
    {{- '<|start|>' + ns.called + ' to=assistant<|channel|>commentary<|message|>' + m.content + '<|end|>' }}
  {%- elif m.role == 'assistant' %}
    {%- set channel = 'analysis' if m.thinking and not loop.last else 'final' %}{# as Unsloth's #}
    {{- '<|start|>assistant<|channel|>' + channel + '<|message|>' + m.content + '<|end|>' }}
  {%- elif m.role == 'user' or loop.first %}
    {{- '<|start|>' + m.role + '<|message|>' + m.content + '<|end|>' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}{# <|return|> #}"""

# As Gemma 4's: results stand in the turn of their calls, before its text, and that turn is not closed.
OPEN_TURNS = """
{%- macro value(v) %}
  {%- if v is string %}<|"|>{{ v }}<|"|>
  {%- elif v is mapping %}{{ '{' }}
    {%- for key, item in v | dictsort %}{{ key }}:{{ value(item) }}{{ ',' if not loop.last }}
    {%- endfor %}{{ '}' }}
  {%- elif v is sequence %}[{% for item in v %}{{ value(item) }}{{ ',' if not loop.last }}{% endfor %}]
  {%- else %}{{ v | tojson }}{% endif %}
{%- endmacro %}
{%- if tools %}{{ '<|turn>system
' + value(tools) + '<turn|>
' }}{% endif %}
{%- set ns = namespace(role=none) %}
{%- for m in messages if m.role != 'tool' %}
  {%- if not (m.role == ns.role == 'assistant') %}
    {{- '<|turn>' + m.role.replace('assistant', 'model') + '
' }}
  {%- endif %}
  {%- set ns.role = m.role %}
  {%- if m.tool_calls and m.reasoning_content %}{{ '<|channel>thought
' + m.reasoning_content + '<channel|>' }}
  {%- endif %}
  {%- for call in m.tool_calls %}
    {{- '<|tool_call>call:' + call.function.name + value(call.function.arguments) + '<tool_call|>' }}
  {%- endfor %}
  {%- for result in m.tool_responses %}
    {{- '<|tool_response>response:' + result.name + value({'value': result.response}) + '<tool_response|>' }}
  {%- else %}{{ '<|tool_response>' if m.tool_calls }}
  {%- endfor %}
  {{- m.content.split('<channel|>')[-1] }}
  {{- '<turn|>
' if m.content or not m.tool_calls }}
{%- endfor %}
{%- if add_generation_prompt and not (messages[-1].tool_calls) %}
  {{- '<|turn>model
' + ('' if enable_thinking else '<|channel>thought
<channel|>') }}
{%- elif add_generation_prompt and enable_thinking and messages[-1].tool_responses %}{{ '<|channel>thought
' }}
{%- endif %}"""

# As Phi-4-mini's: the tools are a text in the system message, and no call is shown.
TOOLS_IN_SYSTEM = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}"
    "{% if message.tools %}{{ '<|tool|>' + message.tools + '<|/tool|>' }}{% endif %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)

# As those that mistral-common writes: any system message moves up, a result may not follow a user, and a
# call may not follow the assistant's text.
MOVES_SYSTEM = """
{%- if tools %}[TOOLS]{{ tools | tojson }}[/TOOLS]{% endif %}
{%- set last_user = messages | selectattr('role', 'eq', 'user') | list | last %}
{%- for m in messages if m.role != 'system' %}
  {%- set before = loop.previtem.role if not loop.first else 'user' %}
  {%- if m.role == 'tool' and before == 'user' or m.tool_calls and (m.content or before == 'assistant') %}
    {{- raise_exception('out of place') }}
  {%- endif %}
  {%- if m is sameas last_user %}{{ messages | selectattr('role', 'eq', 'system') | join(' ', 'content') }}
  {%- endif %}
  {%- if m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}{% endif %}
  {{- m.content + (eos_token if m.role == 'assistant' else '[/' + m.role | upper + ']') }}
{%- endfor %}"""

# As Ministral 3 Reasoning's: reasoning is shown only from a part of the content.
THINKING_PARTS = """
{%- if tools %}[TOOLS]{{ tools | tojson }}[/TOOLS]{% endif %}
{%- for m in messages %}
  {%- for part in ([{'type': 'text', 'text': m.content}] if m.content is string else m.content) %}
    {{- '[THINK]' + part.thinking + '[/THINK]' if part.type == 'thinking' else part.text }}
  {%- endfor %}
  {%- if m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}{% endif %}
  {{- eos_token if m.role == 'assistant' else '[/' + m.role | upper + ']' }}
{%- endfor %}"""

STRICT = {
    "alternating": ALTERNATING,
    "short-ids": SHORT_IDS,
    "one-bare-call": ONE_BARE_CALL,
    "xml-calls": XML_CALLS,
    "cuts-reasoning": CUTS_REASONING,
    "shows-no-calls": SHOWS_NO_CALLS,
    "no-stray-results": NO_STRAY_RESULTS,
    "moves-system": MOVES_SYSTEM,
    "channels": CHANNELS,
    "open-turns": OPEN_TURNS,
    "tools-in-system": TOOLS_IN_SYSTEM,
    "thinking-parts": THINKING_PARTS,
}
