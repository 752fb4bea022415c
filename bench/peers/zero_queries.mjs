// What an application must run beside Zero: an endpoint that checks a user's token, and says what a query's name means.

import { createServer } from "node:http";
import { json } from "node:stream/consumers";
import { boolean, createBuilder, createSchema, number, relationships, string, table } from "@rocicorp/zero";
import { handleQueryRequest } from "@rocicorp/zero/server";
import { jwtVerify } from "jose";

const issues = table("issues")
  .columns({
    id: number(),
    project_id: number(),
    title: string(),
    description: string(),
    status: string(),
    priority: number(),
    assignee_id: number().optional(),
    starred: boolean(),
    rev: number(),
    created_at: number(),
  })
  .primaryKey("id");
const members = table("members")
  .columns({ user_id: number(), project_id: number() })
  .primaryKey("user_id", "project_id");
const issuesOfMembers = relationships(members, ({ many }) => ({
  issues: many({ sourceField: ["project_id"], destSchema: issues, destField: ["project_id"] }),
}));
const schema = createSchema({ tables: [issues, members], relationships: [issuesOfMembers] });
const builder = createBuilder(schema);

// Zero runs this faster than the issues `whereExists` a membership.
const issuesOf = (user) => builder.members.where("user_id", user).related("issues");

const { PORT, SECRET, AUDIENCE } = process.env;

async function answer(request) {
  const token = request.headers.authorization.replace("Bearer ", "");
  const { payload } = await jwtVerify(token, Buffer.from(SECRET), { audience: AUDIENCE });
  const body = await json(request);
  return handleQueryRequest({ schema, body, userID: payload.sub, handler: () => issuesOf(payload.user) });
}

createServer(async (request, response) => {
  if (request.method === "GET") return response.end(); // the benchmark asks whether we are up
  try {
    const result = JSON.stringify(await answer(request));
    response.writeHead(200, { "Content-Type": "application/json" }).end(result);
  } catch (error) {
    response.writeHead(401).end(String(error));
  }
}).listen(Number(PORT), "127.0.0.1");
