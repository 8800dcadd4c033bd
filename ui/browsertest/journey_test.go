//go:build browser

package browsertest

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/requant-project/requant/formats/report"
)

// quick keeps the checks of a conversion short.
func quick(request object) object {
	request["samples"], request["seq_len"] = 4, 64
	return request
}

// TestJourney follows one user from an empty list on. Each step builds on those before.
func TestJourney(t *testing.T) {
	folder := t.TempDir()
	source := filepath.Join(folder, "tiny-llama")
	check(t, os.CopyFS(source, os.DirFS("../../testdata/tiny-llama-fp8")))
	output := filepath.Join(folder, "tiny-llama-nf4")
	s := serve(t, nil, "--allow", folder, "--device", "cpu")
	step := func(name string, run func(*tab)) {
		if !t.Run(name, func(t *testing.T) { run(newTab(t)) }) {
			t.FailNow()
		}
	}

	step("sign in", func(b *tab) {
		b.open(s.base)
		b.see("main", "needs the token")
		b.look("token")
		b.open(s.URL)
		b.see("#first", "No jobs yet")
		b.see("#workers", "@")
		b.until(`location.search === ""`)
		b.look("empty")
	})

	step("refusals stand beside their fields", func(b *tab) {
		b.open(s.base + "/new")
		b.look("new")
		b.enter("[name=source]", filepath.Dir(folder))
		b.see("[data-key=source] .refusal", "--allow")
		b.enter("[name=source]", filepath.Join(folder, "absent"))
		b.see("[data-key=source] .refusal", "absent")
		b.enter("[name=source]", source)
		b.enter("[name=output]", filepath.Join(source, "inside"))
		b.click("#start")
		b.see("[data-key=output] .refusal", "overlaps the source")
		b.until(`document.activeElement.name === "output"`)
		b.click("details:not([data-for]) summary")
		b.enter("[name=seq_len]", "1")
		b.see("[data-key=seq_len] .refusal", "must be between")
		b.look("refused")
	})

	step("NF4 asks for calibration data only when it reads some", func(b *tab) {
		hidden := "!" + query("[name=calibration]") + ".checkVisibility()"
		b.open(s.base + "/new")
		b.click("details[data-for] summary")
		b.until(hidden)
		b.click("[name=calibrated]")
		b.see("[data-key=calibration]", "Calibration data")
		b.click("[name=calibrated]")
		b.until(hidden)
		b.enter("[name=tune]", "10")
		b.see("[data-key=calibration]", "Calibration data")
		b.look("calibrated")
	})

	step("each format shows its own options", func(b *tab) {
		visible := func(key string) string { return query("[name="+key+"]") + ".checkVisibility()" }
		b.open(s.base + "/new")
		b.click("details[data-for] summary")
		b.click("[value=awq]")
		b.until(visible("calibration") + " && " + visible("group_size") + " && !" + visible("double_quant"))
		b.look("awq-options")
		b.enter("[name=awq_stages]", "none")
		b.until("!" + visible("calibration"))
		b.enter("[name=target_kl]", "0.01")
		b.until(visible("calibration"))
		b.click("[value=fp8]")
		b.until(visible("scales") + " && !" + visible("calibration") + " && !" + visible("tune"))
	})

	var first string
	step("submit and read the result", func(b *tab) {
		b.open(s.base + "/new")
		b.enter("[name=source]", source)
		b.enter("[name=output]", output)
		b.click("details:not([data-for]) summary")
		b.enter("[name=samples]", "4")
		b.enter("[name=seq_len]", "64")
		b.see("#command", fmt.Sprintf("requant convert %s %s --to nf4 --samples 4 --seq-len 64", source, output))
		b.see("#plan", "bits per weight")
		b.see("#plan", "embed_tokens")
		b.look("plan")
		b.do(chromedp.KeyEvent(kb.Enter))
		b.see("#verdict", "Passed validation")
		first = must(chromedp.Run(b.ctx, chromedp.Location()))(b.t)
		readResult(b, output)
		b.see("#load", output)
		b.look("result")
	})

	step("the saved page", func(b *tab) {
		b.open("file://" + filepath.Join(output, report.PageName))
		readResult(b, output)
		b.until(fmt.Sprintf(`performance.getEntriesByType("resource").length === 0 && !document.documentElement.outerHTML.includes(%s)`, quote(folder)))
	})

	step("compare with AWQ", func(b *tab) {
		b.open(s.base + "/new")
		b.enter("[name=source]", source)
		b.enter("[name=output]", filepath.Join(folder, "tiny-llama-awq"))
		b.click("[value=awq]")
		b.click("details[data-for] summary")
		b.enter("[name=calibration_samples]", "32")
		b.click("details:not([data-for]) summary")
		b.enter("[name=samples]", "4")
		b.enter("[name=seq_len]", "64")
		b.see("#command", "--to awq --calibration-samples 32 --samples 4 --seq-len 64")
		b.look("awq-plan")
		b.click("#start")
		b.see("#calibration", "32 windows of 64 tokens")
		b.count("#calibration tbody tr", 7)
		b.look("awq")
		b.open(s.base)
		b.click(`[aria-label="Compare tiny-llama-nf4"]`)
		b.click(`[aria-label="Compare tiny-llama-awq"]`)
		b.click("#compare")
		b.see("#conclusion", "KL")
		b.see("#figures thead", "B: tiny-llama-awq")
		b.count(".heat", 2)
		b.count(".notice.warning", 0)
		b.count("#layers tbody tr", 4)
		b.look("compare")
	})

	step("watch, cancel and run again", func(b *tab) {
		b.open(s.base)
		b.count(".jobs tbody tr", 2)
		// No worker has a card, so this job waits.
		s.call(b.t, "/api/jobs", object{"source": source, "output": filepath.Join(folder, "on-a-gpu"), "to": "nf4",
			"device": "cuda", "skip": []string{"layers.0"}}, &object{})
		b.see(".jobs tbody tr", "running")
		b.click(".jobs a")
		b.see("#waiting", "no GPU worker")
		b.click("#cancel")
		b.look("confirm")
		b.click("#confirm .danger")
		b.see("#outcome", "Cancelled")
		b.click("#again")
		b.see("#command", "on-a-gpu --to nf4 --skip layers.0 --device cuda")
	})

	step("the gate, a refusal and a validation", func(b *tab) {
		b.open(s.base + s.run(b.t, quick(object{"source": source, "output": filepath.Join(folder, "strict"), "to": "nf4",
			"max_kl": 1e-9}), "stopped").path())
		b.see("#verdict", "above the limit")
		b.count("#load", 0)
		b.count("#weights tbody tr", 7)
		b.look("stopped")
		b.open(s.base + s.run(b.t, object{"source": filepath.Join(folder, "absent"),
			"output": filepath.Join(folder, "never"), "to": "nf4"}, "failed").path())
		b.see("#outcome", "absent")
		b.look("failed")
		b.open(s.base + "/new")
		b.click("[value=validate]")
		b.enter("[name=source]", source)
		b.enter("[name=candidate]", output)
		b.click("#start")
		b.see("#no-tensors", "A validation writes no files")
		b.count("#depth svg", 1)
		b.open(s.base)
		b.count(".jobs tbody tr", 6)
		b.see(".jobs tbody", "no such file")
		b.look("jobs")
		b.open(s.base + "/?state=stopped")
		b.see(".jobs tbody", "strict")
		b.count(".jobs tbody tr", 1)
	})

	step("delete a job", func(b *tab) {
		b.open(s.base + s.run(b.t, object{"source": filepath.Join(folder, "absent"),
			"output": filepath.Join(folder, "typo"), "to": "nf4"}, "failed").path())
		b.see("#outcome", "absent")
		b.click("#delete")
		b.click("#confirm .danger")
		b.count(".jobs tbody tr", 6)
	})

	step("hostile names stay text", func(b *tab) {
		const name = `</script><img src=x onerror="window.owned=1">.0.</svg><b id=owned>.weight`
		hostile := filepath.Join(folder, "<i id=owned>'$(x)")
		writeTensor(b.t, hostile+".safetensors", name)
		page := s.run(b.t, object{"source": hostile + ".safetensors", "output": hostile, "to": "bf16"}, "passed").path()
		for _, address := range []string{s.base + page, "file://" + filepath.Join(hostile, report.PageName)} {
			b.open(address)
			b.see("#tensors tbody td", name)
			b.see("#weights tbody th", "</svg><b id=owned>")
			b.see("h1", "<i id=owned>")
			b.until(`!window.owned && !document.querySelector("img")`)
		}
		b.open(s.base + "/?q=owned")
		b.see(".jobs a", "<i id=owned>")
		b.count("#owned", 0)
	})

	step("the UI of a cluster", func(b *tab) {
		blind, sighted := serve(b.t, s.Environment), serve(b.t, s.Environment, "--allow", folder)
		page := first[len(s.base):]
		b.open(blind.base + page + "&token=" + blind.token)
		b.see("#verdict", "Passed validation")
		b.see("#no-tensors", "--allow")
		b.open(blind.base + "/new")
		b.enter("[name=source]", source)
		b.see("#plan", "A worker makes the plan")
		b.open(sighted.base + page + "&token=" + sighted.token)
		b.count("#weights tbody tr", 7)
		b.open("about:blank") // before its server goes
	})

	step("an output that is replaced or moved", func(b *tab) {
		s.run(b.t, object{"source": source, "output": output, "to": "bf16", "overwrite": true, "validate": "weights"}, "passed")
		b.open(first)
		b.see("#no-tensors", "another run has since replaced them")
		b.see(".lede", "nf4")
		b.count("#tensors, #load", 0)
		check(b.t, os.Rename(output, output+"-moved"))
		b.open(first)
		b.see("#no-tensors", "moved or deleted")
		// The page of a source's own conversion is not carried over.
		b.open(s.base + s.run(b.t,
			object{"source": output + "-moved", "output": output, "to": "f32", "validate": "weights"}, "passed").path())
		b.see("details", report.PageName+": the report of an earlier conversion")
	})
}

// readResult holds a page of the sample's NF4 result against the JSON report.
func readResult(b *tab, output string) {
	b.t.Helper()
	saved := must(report.Parse(must(os.ReadFile(filepath.Join(output, report.FileName)))(b.t)))(b.t)
	b.until(fmt.Sprintf("Math.abs(parseFloat(%s.textContent) / %g - 1) < 0.005", query(".metric .figure"), saved.KLMean))
	b.count("#weights tbody td", 7*4)
	b.count("#depth svg, #spread svg, #gradient svg", 4)
	b.until(`getComputedStyle(document.querySelector('#depth [data-paint*="stroke:first"]')).stroke !== "none"`)
	b.see("#tensors tbody td", saved.Weights.Worst)
	b.see("#tensors output", fmt.Sprintf("of %d", saved.Weights.Checked))
}

// writeTensor saves one F32 tensor whose values BF16 cannot hold exactly.
func writeTensor(t *testing.T, path, name string) {
	header := must(json.Marshal(object{name: object{"dtype": "F32", "shape": []int{2, 2}, "data_offsets": []int{0, 16}}}))(t)
	data := must(binary.Append(nil, binary.LittleEndian, []float32{0.1, 0.2, 0.3, 0.7}))(t)
	check(t, os.WriteFile(path, slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header, data),
		0o644))
}

func TestPaging(t *testing.T) {
	s := serve(t, nil)
	s.fill(t, 30)
	all := s.walk(t, "size=200")
	for _, query := range []string{"size=4", "size=7&q=FILLER+bf16", "size=10&state=failed"} {
		if got := s.walk(t, query); len(got) != 30 || !slices.Equal(got, all) {
			t.Errorf("the pages of %s hold %v, want %v", query, got, all)
		}
	}
	b := newTab(t)
	b.open(s.URL)
	b.count(".jobs tbody tr", 25)
	b.click("#older")
	b.count(".jobs tbody tr", 5)
	b.click("#newer")
	b.count(".jobs tbody tr", 25)
	b.enter("[name=q]", "filler-002")
	b.count(".jobs tbody tr", 10)
	b.enter("[name=q]", "nothing")
	b.see(".pager output", "No job matches")
}
