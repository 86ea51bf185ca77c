import { useChat } from "@ai-sdk/react";
import {
  DefaultChatTransport,
  getToolName,
  isToolUIPart,
  lastAssistantMessageIsCompleteWithApprovalResponses,
} from "ai";
import { useEffect, useState } from "react";
import { createRoot } from "react-dom/client";

const api = "/v1/agents/shop/chat";
const id = (sessionStorage.chat ??= crypto.randomUUID());
let runId; // Of the latest request, which a stop may overtake.

async function post(path, body = {}) {
  const headers = { "content-type": "application/json" };
  const response = await fetch(path, { method: "POST", headers, body: JSON.stringify(body) });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

async function history() {
  const response = await fetch(`${api}/${id}/messages`);
  if (response.status === 404) return [];
  if (!response.ok) throw new Error(await response.text());
  return (await response.json()).messages;
}

function Chat({ stored }) {
  const [problem, setProblem] = useState();
  const [stopped, setStopped] = useState(false);
  const last = stored.at(-1);
  const chat = useChat({
    id,
    messages: stored,
    resume: last?.metadata.status === "running",
    transport: new DefaultChatTransport({
      api,
      body: () => ({ runId: (runId = crypto.randomUUID()) }),
      // Named, so that it is replayed even if it has ended since the history was read.
      prepareReconnectToStreamRequest: () => ({ api: `${api}/${id}/stream?message=${last.id}` }),
    }),
    sendAutomaticallyWhen: lastAssistantMessageIsCompleteWithApprovalResponses,
  });
  const streaming = chat.status === "submitted" || chat.status === "streaming";
  const latest = chat.messages.at(-1);
  const busy = streaming || ["running", "waiting"].includes(latest?.metadata?.status);

  // chat.stop() would only close the connection, as a reload does. This stops the work.
  async function stop() {
    await post(`${api}/${id}/cancel`, { messageId: latest.id, runId });
    setStopped(true);
  }

  // An open stream brings the receipt itself, unless it ends at an approval before the stop arrives.
  useEffect(() => {
    if (!stopped || streaming) return;
    setStopped(false);
    if (busy) history().then(chat.setMessages, setProblem);
  }, [stopped, streaming]);

  function send(form) {
    setProblem();
    chat.sendMessage({ text: form.get("text") });
  }

  return (
    <>
      {chat.messages.map((message) => (
        <article key={message.id} className={message.role}>
          {message.parts.map((part, index) => (
            <Part key={index} part={part} decide={chat.addToolApprovalResponse} />
          ))}
          {message.metadata?.turn && message.parts.some(isToolUIPart) && !(busy && message === latest) && (
            <Undo turn={message.metadata.turn} onError={setProblem} />
          )}
        </article>
      ))}
      {(problem ?? chat.error) && <section role="alert">{(problem ?? chat.error).message}</section>}
      <form action={send}>
        <input name="text" aria-label="Message" placeholder="Order a lamp, or build the report" required />
        <button disabled={busy}>Send</button>
        <button type="button" disabled={!busy} onClick={() => stop().catch(setProblem)}>
          Stop
        </button>
      </form>
    </>
  );
}

function Part({ part, decide }) {
  if (part.type === "text") return <p>{part.text}</p>;
  if (part.type === "data-receipt") return <Receipt receipt={part.data} />;
  if (!isToolUIPart(part)) return null;
  const answer = (approved) => () => decide({ id: part.approval.id, approved });
  return (
    <section aria-label="Call">
      <code>
        {getToolName(part)} {JSON.stringify(part.input)}
      </code>
      {part.state === "approval-requested" ? (
        <div>
          <button onClick={answer(true)}>Approve</button> <button onClick={answer(false)}>Deny</button>
        </div>
      ) : (
        <div>{outcomeOf(part)}</div>
      )}
    </section>
  );
}

function outcomeOf({ state, output, errorText }) {
  if (state === "output-denied") return "Denied";
  if (state === "output-error") return errorText;
  if (state !== "output-available") return "Running…";
  return typeof output === "string" ? output : JSON.stringify(output);
}

function Receipt({ receipt }) {
  return (
    <section aria-label="Receipt" className={receipt.confirmed ? "good" : "open"}>
      {receipt.confirmed ? "Stopped. Everything was seen to end." : "Some work was not seen to end."}
      <Work items={receipt.work} />
    </section>
  );
}

function Work({ items }) {
  return (
    <ul>
      {items.map((work) => (
        <li key={work.id}>
          {work.kind} {work.name}: {work.outcome ?? "running"}
          {work.children.length > 0 && <Work items={work.children} />}
        </li>
      ))}
    </ul>
  );
}

function Undo({ turn, onError }) {
  const [report, setReport] = useState();
  const undo = () => post(`/v1/turns/${turn}/undo`).then(setReport, onError);
  if (!report) return <button onClick={undo}>Undo</button>;
  return (
    <section aria-label="Undo" className={report.complete ? "good" : "open"}>
      {report.complete ? "No effect remains." : "Not everything was undone."}
      <ul>
        {report.effects.map((effect, index) => (
          <li key={index}>
            {effect.name}: {effect.state} {effect.note}
          </li>
        ))}
      </ul>
    </section>
  );
}

const root = createRoot(document.getElementById("root"));
history().then(
  (stored) => root.render(<Chat stored={stored} />),
  (error) => root.render(<section role="alert">{error.message}</section>),
);
