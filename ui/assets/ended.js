import { call, find, show } from "./common.js";

const { api, query } = find("#job").dataset;

find("#delete").addEventListener("click", () => find("#confirm").showModal());
find("#confirm .danger").addEventListener("click", async () => {
  find("#delete").disabled = true;
  try {
    await call(`${api}/delete${query}`, {});
    location.replace("/");
  } catch (error) {
    find("#delete").disabled = false;
    show(find("#trouble"), error.message);
  }
});
