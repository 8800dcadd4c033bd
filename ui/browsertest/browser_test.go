//go:build browser

package browsertest

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/chromedp"
)

// browser is the Chromium that the tests share.
var browser context.Context

func TestMain(m *testing.M) {
	options := []chromedp.ExecAllocatorOption{
		chromedp.ExecPath(findChromium()), chromedp.Headless, chromedp.DisableGPU, chromedp.NoFirstRun,
		chromedp.NoDefaultBrowserCheck,
		chromedp.Flag("no-sandbox", os.Geteuid() == 0), // it does not start as root with its sandbox
	}
	for _, flag := range []string{"disable-quic", "disable-background-networking", "disable-component-update",
		"disable-sync", "disable-dev-shm-usage"} {
		options = append(options, chromedp.Flag(flag, true))
	}
	allocator, stop := chromedp.NewExecAllocator(context.Background(), options...)
	defer stop()
	browser, _ = chromedp.NewContext(allocator)
	m.Run()
}

func findChromium() string {
	for _, name := range []string{"chromium", "chromium-browser", "google-chrome"} {
		if path, err := exec.LookPath(cmp.Or(os.Getenv("CHROMIUM"), name)); err == nil {
			return path
		}
	}
	return ""
}

// tab is a page in the browser. A script error, or anything that the Content-Security-Policy blocks, fails its test.
type tab struct {
	t   *testing.T
	ctx context.Context
}

func newTab(t *testing.T) *tab {
	t.Helper()
	if findChromium() == "" {
		t.Fatal("these tests need Chromium: install it (on Debian, apt-get install chromium), or set CHROMIUM to its path")
	}
	check(t, chromedp.Do(browser))
	ctx, closeTab := chromedp.NewContext(browser)
	check(t, chromedp.Do(ctx))
	messages, drained := chromedp.Console(ctx), make(chan struct{})
	go func() {
		defer close(drained)
		for message, err := range messages {
			if err != nil {
				return
			}
			// The browser also logs each refusal that a test provokes.
			if (message.Type == chromedp.ConsoleException || message.Type == "error") &&
				!strings.Contains(message.Text, "responded with a status of 4") {
				t.Errorf("the browser reported: %s (%s:%d)", message.Text, message.URL, message.Line+1)
			}
		}
	}()
	t.Cleanup(func() {
		closeTab()
		<-drained
	})
	b := &tab{t, ctx}
	b.do(chromedp.EmulateViewport(1200, 800))
	return b
}

func (b *tab) do(steps ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	ctx, cancel := context.WithTimeout(b.ctx, patience)
	defer cancel()
	check(b.t, chromedp.Do(ctx, steps...))
}

func (b *tab) open(address string) {
	b.t.Helper()
	b.do(chromedp.Navigate(address))
}

func (b *tab) click(selector string) {
	b.t.Helper()
	b.do(chromedp.Click(chromedp.CSS(selector)))
}

// enter types over what a control holds.
func (b *tab) enter(selector, text string) {
	b.t.Helper()
	b.until(query(selector) + "?.select() === undefined")
	b.do(chromedp.SendKeys(chromedp.CSS(selector), text))
}

func quote(text string) string {
	quoted, _ := json.Marshal(text) // strings always encode
	return string(quoted)
}

func query(selector string) string { return "document.querySelector(" + quote(selector) + ")" }

// until waits for an expression to be true, through reloads of the page.
func (b *tab) until(expression string) {
	b.t.Helper()
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); time.Sleep(25 * time.Millisecond) {
		if holds, _ := chromedp.Run(b.ctx,
			chromedp.Evaluate[bool](`document.readyState === "complete" && Boolean(`+expression+")")); holds {
			return
		}
	}
	text, _ := chromedp.Run(b.ctx, chromedp.Evaluate[string]("document.body.innerText"))
	b.t.Fatalf("never true: %s\nThe page says:\n%s", expression, text)
}

// see waits for a visible element to hold some text.
func (b *tab) see(selector, text string) {
	b.t.Helper()
	b.until(fmt.Sprintf("%s.checkVisibility() && %[1]s.textContent.includes(%s)", query(selector), quote(text)))
}

func (b *tab) count(selector string, want int) {
	b.t.Helper()
	b.until(fmt.Sprintf("document.querySelectorAll(%s).length === %d", quote(selector), want))
}

// look checks that the page fits a wide and a narrow window and follows the colour scheme, and saves
// screenshots if asked to.
func (b *tab) look(name string) {
	b.t.Helper()
	for _, view := range []struct {
		name, scheme, background string
		width                    int64
	}{{"narrow", "light", "246", 380}, {"dark", "dark", "15", 1200}, {"light", "light", "246", 1200}} {
		must(chromedp.Call(b.ctx, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{
			Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: view.scheme}},
		}))(b.t)
		b.do(chromedp.EmulateViewport(view.width, 800))
		b.until(fmt.Sprintf("document.documentElement.scrollWidth <= %d && getComputedStyle(document.body).backgroundColor.startsWith('rgb(%s,')", view.width, view.background))
		if folder := os.Getenv("SCREENSHOTS"); folder != "" {
			check(b.t, os.WriteFile(filepath.Join(folder, name+"-"+view.name+".png"),
				must(chromedp.Run(b.ctx, chromedp.FullScreenshot(100)))(b.t), 0o644))
		}
	}
}
