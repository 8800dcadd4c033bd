package worker

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/requant-project/requant/job"
)

// unusable is a GPU that cannot be used or, if gpu is nil, a fault that hides them all.
type unusable struct {
	gpu   *gpu
	cause string
}

// noDriverError says that this build or this host has no way to reach a GPU, which on most hosts is as it should be.
type noDriverError struct{ error }

// findGPUs sorts the GPUs of a choice into those that meet the back end's requirements and the rest. It opens none.
func findGPUs(driver GPUDriver, choice string) *gpuPool {
	p := &gpuPool{driver: driver}
	if choice == "cpu" {
		return p
	}
	count, err := driver.Count()
	if errors.As(err, new(noDriverError)) && choice == job.DefaultDevice && !hostShowsGPU() {
		return p
	}
	if err != nil {
		p.leaveOut(nil, err)
		return p
	}
	for ordinal := range count {
		g := &gpu{ordinal: ordinal, choice: fmt.Sprintf("cuda:%d", ordinal)}
		if !g.matches(choice) {
			continue
		}
		model, err := driver.Name(ordinal)
		g.name = fmt.Sprintf("%s (%s)", g.choice, cmp.Or(model, "unknown"))
		if err := cmp.Or(err, driver.Check(ordinal)); err != nil {
			p.leaveOut(g, err)
		} else {
			p.all = append(p.all, g)
		}
	}
	if p.count()+len(p.leftOut) == 0 && choice != job.DefaultDevice {
		p.leaveOut(nil, fmt.Errorf("there is no device %s, as the NVIDIA driver sees %d GPUs", choice, count))
	}
	return p
}

// driverFiles exist where an NVIDIA driver is loaded: on a host, in a container, under WSL.
var driverFiles = []string{"/proc/driver/nvidia/version", "/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1"}

func hostShowsGPU() bool {
	if visible, isSet := os.LookupEnv("CUDA_VISIBLE_DEVICES"); isSet && (visible == "" || visible == "-1") {
		return false
	}
	return slices.ContainsFunc(driverFiles, func(path string) bool {
		_, err := os.Stat(path)
		return err == nil
	})
}

// openAll opens the GPUs side by side, and leaves out those that fail. With keepFull, one that is only
// out of memory stays, to be opened when it is next needed.
func (p *gpuPool) openAll(keepFull bool) {
	found, errs := p.all, make([]error, p.count())
	var opening sync.WaitGroup
	for i, gpu := range found {
		gpu.reserved.Lock()
		opening.Go(func() {
			defer gpu.release()
			errs[i] = p.open(gpu)
		})
	}
	opening.Wait()
	p.all = nil
	for i, gpu := range found {
		if errs[i] == nil || keepFull && p.driver.IsOutOfMemory(errs[i]) {
			p.all = append(p.all, gpu)
		} else {
			p.leaveOut(gpu, errs[i])
		}
	}
}

func (p *gpuPool) leaveOut(gpu *gpu, cause error) {
	firstLine, _, _ := strings.Cut(cause.Error(), "\n") // the others come from cleaning up
	p.leftOut = append(p.leftOut, unusable{gpu, firstLine})
}

// insist refuses a choice that needs a GPU, if none is left.
func (p *gpuPool) insist(choice string) error {
	if p.count() > 0 || choice == "cpu" || choice == job.DefaultDevice {
		return nil
	}
	return errors.New(p.whyUnusable(choice))
}

// whyUnusable names the GPUs of a choice that cannot be used, giving each cause once. It is empty if there are none.
func (p *gpuPool) whyUnusable(choice string) string {
	var causes, found []string
	names := map[string][]string{}
	for _, left := range p.leftOut {
		switch {
		case choice == "cpu":
		case left.gpu == nil:
			found = append(found, "no GPU can be used: "+left.cause)
		case left.gpu.matches(choice):
			if names[left.cause] == nil {
				causes = append(causes, left.cause)
			}
			names[left.cause] = append(names[left.cause], left.gpu.name)
		}
	}
	for _, cause := range causes {
		found = append(found, strings.Join(names[cause], ", ")+" cannot be used: "+cause)
	}
	if broken := p.broken.Load(); broken != nil && choice != "cpu" {
		found = append(found, (*broken).Error())
	}
	return strings.Join(found, "; ")
}

// hint is whyUnusable as a sentence.
func (p *gpuPool) hint(choice string) string {
	why := p.whyUnusable(choice)
	if why == "" {
		return ""
	}
	if rest, found := strings.CutPrefix(why, "no "); found {
		why = "No " + rest
	}
	return why + "."
}

// DescribeDevice says what a worker on this host would use for a choice of device, short of a self-test.
func DescribeDevice(choice string) (job.Device, error) {
	gpus := findGPUs(hostDriver{}, choice)
	if err := gpus.insist(choice); err != nil {
		return job.Device{}, err
	}
	if gpus.count() > 0 {
		return gpus.Describe(choice)
	}
	return newProcessor(gpus).Describe(choice)
}

// TestGPUs runs the self-test of every GPU. It says which passed, and why any other cannot be used.
func TestGPUs() (passed []string, err error) {
	gpus := findGPUs(hostDriver{}, job.DefaultDevice)
	gpus.openAll(false)
	defer gpus.close()
	if why := gpus.whyUnusable(job.DefaultDevice); why != "" {
		err = errors.New(why)
	}
	return gpus.names(), err
}
